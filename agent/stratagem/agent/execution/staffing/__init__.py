"""The assignment of a roster's people to the actions of a run.

`protocol` is the interface to the advisor, `eligibility` applies the advisor's hard constraints, `assignment` staffs a
decision by bipartite matching (`vacancies`), and `reported_staff` reads the operator's selections from reports.
"""
