"""Small inputs for the advisor, whose expected results can be computed directly."""

from stratagem.agent.advisor import Offers, Table

PEOPLE = [
    {
        "person": "ana",
        "grade": 5,
        "skills": "Weld; diesel",
        "free": "2030-01-15",
        "wants": "rota;norfolk",
        "region": "east",
        "rank": "E5",
    },
    {
        "person": "bo",
        "grade": 3,
        "skills": ["diesel"],
        "free": "1 Mar 2030",
        "wants": "Norfolk",
        "region": "west",
        "rank": "e3",
    },
    {"person": "cy"},
]
JOBS = [
    {
        "job": "dock",
        "grade": 4,
        "needs": "weld;diesel",
        "starts": "2030-02-01",
        "location": "norfolk",
        "region": "East",
        "priority": 5,
        "rank": "E4",
    },
    {"job": "yard", "location": "rota", "region": "abroad", "priority": 2},
]
PEOPLE_AND_JOBS = Offers(people=Table.parse(PEOPLE), jobs=Table.parse(JOBS))

# One case with the features of `generate_choice_data`. Candidate b has the higher skill.
SINGLE_CASE = {"candidate": ["a", "b"], "skill": [0.2, 0.9], "cost": [0, None], "noise": [0, 0], "colour": ["red", ""]}
SKILL_CONSTRAINT = {"skill": {"job": "skill", "scale": [0, 1]}}
