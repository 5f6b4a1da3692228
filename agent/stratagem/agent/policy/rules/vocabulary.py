"""The actions and the features that the rules of one mission may use, and how likely each is to be proposed."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.model.action_spec import ActionSpec
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.nodes import BOOLEAN_STATES
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.policy.rules.families import Family, find_families
from stratagem.agent.policy.rules.features import (
    Source,
    create_step_feature,
    list_features,
    sum_over_members,
    sum_over_parents,
)
from stratagem.agent.policy.rules.language import ActionTemplate, Command, Feature, Quantity
from stratagem.agent.runtime.arrays import Floats

_DISTANCE_DECAY = 0.5  # The weight of the features at one distance from an action, relative to the next nearer ones.
_MEMBER_ACTION_WEIGHT = 0.3  # Of all single members' actions together, relative to that of their family.
# The relative weights of the kinds of features, where a rule has them.
_MEMBER_FEATURE_WEIGHT = 1.0
_SUM_FEATURE_WEIGHT = 0.2
_OTHER_FEATURE_WEIGHT = 0.15  # For a family's rule, of the features of nodes outside the family.
_STEP_FEATURE_WEIGHT = 0.2


class FeatureDistribution(NamedTuple):
    """Features with their probabilities [feature] of being proposed."""

    features: list[Feature]
    probabilities: Floats


class _FamilyFeatures(NamedTuple):
    """The features of a family: those of each member, and their sums over all members."""

    member_features: list[Feature]
    sums: list[Feature]
    node_names: set[str]


class Vocabulary:
    """The building blocks of a mission's rules. Threads may share an instance.

    Attributes:
        actions: The templates of the single actions and of the families.
        action_probabilities: [template] the probability that a new rule has it.
        commands: The distinct commands of all templates.
        quantities: The distinct quantities of all features.
        get_features: Returns the `FeatureDistribution` of the rules that start an `ActionTemplate`.
    """

    def __init__(self, model: CompiledMission, circuit: CompiledCircuit) -> None:
        self._model = model
        self._sources = _list_sources(model, circuit)
        specs = {model.actions.names[action]: model.actions.specs[action] for action in circuit.layout.actions}
        families = find_families(
            {name: (spec.node.states, spec.node.kind, _list_schedule_steps(spec)) for name, spec in specs.items()},
            {name: _compute_signature(sources) for name, sources in self._sources.items()},
        )
        self._single_features = list_features([source for sources in self._sources.values() for source in sources])
        self._family_features = {family.members: self._list_family_features(family) for family in families}
        self._step_features = [] if model.mission.is_ongoing else [create_step_feature(model.horizon)]

        weights: dict[ActionTemplate, float] = {}
        weight_by_name = dict.fromkeys(specs, 1.0)
        for family in families:
            for pattern in family.action_patterns:
                names = family.list_names(pattern)
                weights |= dict.fromkeys(_iterate_templates(pattern, names, specs[names[0]], family.members), 1.0)
                weight_by_name |= dict.fromkeys(names, _MEMBER_ACTION_WEIGHT / len(names))
        for name, spec in specs.items():
            weights |= dict.fromkeys(_iterate_templates(name, [name], spec, ()), weight_by_name[name])
        self.actions = list(weights)
        self.action_probabilities = np.array(list(weights.values())) / sum(weights.values())
        self.commands = list(dict.fromkeys(item for action in self.actions for row in action.commands for item in row))
        features = [*self._single_features, *self._step_features]
        features += [item for group in self._family_features.values() for item in (*group.member_features, *group.sums)]
        self.quantities: list[Quantity] = list(dict.fromkeys(key for item in features for key in item.quantities))

        edges = [(node, parent) for node in circuit.layout.nodes for parent, _ in model.lagged_parents[node]]
        children, parents = np.array(edges, np.int32).reshape(-1, 2).T
        self._graph = coo_array((np.ones(len(edges)), (children, parents)), shape=(model.node_count,) * 2).tocsr()
        self.get_features = cache(self._weigh_features)

    def _list_family_features(self, family: Family) -> _FamilyFeatures:
        sources = []
        for pattern in family.node_patterns:
            for members in zip(*(self._sources[name] for name in family.list_names(pattern)), strict=True):
                sources.append(members[0]._replace(text=pattern, nodes=tuple(member.nodes[0] for member in members)))
        member_features = list_features(sources)
        simple_features = [feature for feature in member_features if len(feature.quantities[0]) == 1]
        for feature in simple_features:
            parents = self._find_parent_members([term.name for (term,) in feature.quantities])
            if any(parents) and min(map(len, parents)) < len(parents) - 1:
                member_features.append(sum_over_parents(feature, parents))
        node_names = {node.name for source in sources for node in source.nodes}
        return _FamilyFeatures(member_features, list(map(sum_over_members, simple_features)), node_names)

    def _find_parent_members(self, names: Sequence[str]) -> list[list[int]]:
        """Return, for each of the nodes `names`, the indices of the others whose previous state it depends on."""
        model = self._model
        member_by_node = {model.chance_nodes[name]: member for member, name in enumerate(names)}
        parents = []
        for node in member_by_node:
            ancestors = find_step_ancestors(model, [node])
            earlier_nodes = {parent for child in ancestors for parent, lag in model.lagged_parents[child] if lag}
            parents.append(
                sorted(member_by_node[parent] for parent in earlier_nodes - {node} if parent in member_by_node)
            )
        return parents

    def _weigh_features(self, action: ActionTemplate) -> FeatureDistribution:
        """Return the features for `action`. Those of nodes near it in the network are the most probable."""
        family = self._family_features.get(action.members)
        singles = self._single_features
        if family:
            singles = [item for item in singles if item.quantities[0][0].name not in family.node_names]
        member_features = family.member_features if family else []
        sums = [feature for group in self._family_features.values() for feature in group.sums]
        weights = np.concatenate(
            (
                _MEMBER_FEATURE_WEIGHT * _normalize_weights(np.ones(len(member_features))),
                (_OTHER_FEATURE_WEIGHT if family else _MEMBER_FEATURE_WEIGHT)
                * self._weigh_by_distance(action, singles),
                _SUM_FEATURE_WEIGHT * _normalize_weights(np.ones(len(sums))),
                np.full(len(self._step_features), _STEP_FEATURE_WEIGHT),
            )
        )
        return FeatureDistribution(
            [*member_features, *singles, *sums, *self._step_features], _normalize_weights(weights)
        )

    def _weigh_by_distance(self, action: ActionTemplate, features: Sequence[Feature]) -> Floats:
        """Return a distribution [feature] that decays with the undirected distance from `action` in the network."""
        model = self._model
        actions = [model.actions.index_by_name[commands[0].name] for commands in action.commands]
        distances = dijkstra(self._graph, directed=False, indices=actions, unweighted=True, min_only=True)
        feature_distances = [
            min(distances[model.chance_nodes[term.name]] for term in feature.quantities[0]) for feature in features
        ]
        _, ranks, counts = np.unique(feature_distances, return_inverse=True, return_counts=True)
        return _normalize_weights(_DISTANCE_DECAY**ranks / counts[ranks])


def _normalize_weights(weights: Floats) -> Floats:
    normalized: Floats = weights / weights.sum() if len(weights) else weights
    return normalized


def _list_sources(model: CompiledMission, circuit: CompiledCircuit) -> dict[str, list[Source]]:
    """Return, by name, the declared nodes whose belief the simulator holds when the action is selected."""
    information = circuit.information
    sources: dict[str, list[Source]] = {}
    for name, node in model.chance_nodes.items():
        for lag in (0, 1) if node in information.early_nodes else (1,):
            if (node, lag) in circuit.layout.planes and len(model.nodes[node].states) > 1:
                source = Source(name, (model.nodes[node],), lag, node in information.known_nodes)
                sources.setdefault(name, []).append(source)
    return sources


def _compute_signature(sources: Sequence[Source]) -> Hashable:
    """Return what must be equal for the `sources` of two nodes to have the same features."""
    return tuple(
        (source.nodes[0].states, source.nodes[0].is_integer, source.lag, source.is_known) for source in sources
    )


def _list_schedule_steps(spec: ActionSpec) -> tuple[tuple[int, ...], ...]:
    """Return the steps of each schedule, or one empty tuple for an action without schedules."""
    return tuple(sorted({schedule.steps for schedule in spec.schedules})) or ((),)


def _iterate_templates(
    text: str, names: Sequence[str], spec: ActionSpec, members: tuple[str, ...]
) -> Iterator[ActionTemplate]:
    """Yield the templates of the actions `names` [member], which are like `spec`, and which `text` stands for."""
    choices = sorted(spec.start_choices)
    if spec.node.is_integer and choices and not spec.schedules:
        commands = tuple(tuple(Command(name, choice) for choice in choices) for name in names)
        yield ActionTemplate(text, commands, members, tuple(int(spec.format_choice(choice)) for choice in choices))
        return
    for choice in choices:
        is_plain = spec.node.states == BOOLEAN_STATES and not spec.sets_effect
        state_text = text if is_plain else f"{text} = {spec.format_choice(choice)}"
        for steps in _list_schedule_steps(spec):
            schedule_text = f" at step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}" if steps else ""
            commands = tuple((Command(name, choice, steps),) for name in names)
            yield ActionTemplate(state_text + schedule_text, commands, members)
