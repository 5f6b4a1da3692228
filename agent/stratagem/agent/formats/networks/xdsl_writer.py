"""Writer of GeNIe's XDSL. Reading its output gives the same network, so this is the lossless format."""

import json
import re
from collections import Counter
from collections.abc import Collection
from unicodedata import normalize
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from stratagem.agent.formats.networks.bayesian_network import Network, NetworkVariable, NodeDefinition
from stratagem.agent.formats.networks.parsing import serialize_floats
from stratagem.agent.formats.networks.xdsl_reader import METADATA_PROPERTY_ID, VALUES_TAG_BY_NODE_TAG

_TAG_BY_FORM = {"table": "cpt", "noisy-max": "noisymax", "weights": "mau", "formula": "maux"}
_IDENTIFIER_PATTERN = re.compile("[A-Za-z][A-Za-z0-9_]*")
_NODE_WIDTH_PIXELS = 130
_NODE_HEIGHT_PIXELS = 50
_NODE_GAP_PIXELS = 40


def write_xdsl(network: Network) -> str:
    """Return any network as XDSL, with a layout so that GeNIe can display it."""
    id_by_name = _assign_identifiers(network.variables)
    network_id = _assign_identifiers([network.name])[network.name]
    root = Element("smile", version="1.0", id=network_id, numsamples="10000")
    nodes = SubElement(root, "nodes")
    nodes.extend([_build_node_element(network, variable, id_by_name) for variable in network.variables.values()])
    if network.slice_count:
        root.append(_build_dynamic_element(network, id_by_name))
    genie = SubElement(SubElement(root, "extensions"), "genie", version="1.0", name=network_id)
    _add_layout(genie, network, id_by_name)
    indent(root, "\t")
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, "unicode") + "\n"


def _assign_identifiers(names: Collection[str]) -> dict[str, str]:
    """Return a unique XDSL identifier for each name, in the same order. A valid identifier is unchanged."""
    id_by_name = {name: name for name in names}
    used_ids = {name for name in names if _IDENTIFIER_PATTERN.fullmatch(name)}
    last_suffix_by_stem = Counter[str]()
    for name in names:
        if _IDENTIFIER_PATTERN.fullmatch(name):
            continue
        ascii_name = normalize("NFKD", name).encode("ascii", "ignore").decode()
        stem = re.sub("[^A-Za-z0-9_]+", "_", ascii_name)
        if not _IDENTIFIER_PATTERN.fullmatch(stem):
            stem = f"x{stem}"
        identifier = stem
        while identifier in used_ids:
            last_suffix_by_stem[stem] += 1
            identifier = f"{stem}_{last_suffix_by_stem[stem]}"
        used_ids.add(identifier)
        id_by_name[name] = identifier
    return id_by_name


def _build_node_element(network: Network, variable: NetworkVariable, id_by_name: dict[str, str]) -> Element:
    """Return a child of <nodes>, with the node's states, its initial definition and its `NodeMetadata`."""
    definition = variable.initial_definition
    element = Element(_select_tag(variable, definition), id=id_by_name[variable.name])
    if variable.timing != "static":
        element.set("dynamic", variable.timing)
    state_ids = list(_assign_identifiers(variable.states).values())
    for state_id in state_ids:
        SubElement(element, "state", id=state_id)
    _add_definition(element, network, definition, [id_by_name[parent] for parent in variable.parents])
    names = [variable.name, *variable.states]
    metadata = {
        "names": [] if names == [id_by_name[variable.name], *state_ids] else names,
        "cuts": variable.bin_edges,
        "counts": [] if definition.row_counts is None else definition.row_counts.tolist(),
        "impossible_rows": definition.impossible_rows,
    }
    present_metadata = {key: value for key, value in metadata.items() if value}
    if present_metadata:
        SubElement(element, "property", id=METADATA_PROPERTY_ID).text = json.dumps(present_metadata)
    return element


def _build_dynamic_element(network: Network, id_by_name: dict[str, str]) -> Element:
    """Return <dynamic>, with the temporal definitions. Each lists only the parents that its order adds."""
    dynamic = Element("dynamic", numslices=str(network.slice_count))
    for variable in network.variables.values():
        for order, definition in variable.temporal_definitions.items():
            tag = _select_tag(variable, definition)
            element = SubElement(dynamic, tag, id=id_by_name[variable.name], order=str(order))
            parent_ids = [id_by_name[link.name] for link in definition.parents if link.lag == order]
            _add_definition(element, network, definition, parent_ids)
    return dynamic


def _select_tag(variable: NetworkVariable, definition: NodeDefinition) -> str:
    """Return the tag of the element for one of the variable's definitions."""
    if variable.kind != "chance" and definition.form == "table":
        return variable.kind
    return _TAG_BY_FORM[definition.form]


def _add_definition(element: Element, network: Network, definition: NodeDefinition, parent_ids: list[str]) -> None:
    """Add the children that hold a definition's parents and values."""
    if parent_ids:
        SubElement(element, "parents").text = " ".join(parent_ids)
    if element.tag == "noisymax":
        _add_noisy_max(element, definition, network.get_parent_cardinalities(definition))
    elif element.tag == "maux":
        SubElement(element, "expression").text = definition.formula
    elif element.tag != "decision":
        SubElement(element, VALUES_TAG_BY_NODE_TAG[element.tag]).text = serialize_floats(definition.values)


def _add_noisy_max(element: Element, definition: NodeDefinition, cardinalities: list[int]) -> None:
    """Add <strengths> and <parameters>. GeNIe requires each parent's state with the least effect to come last."""
    strengths: list[int] = []
    rows: list[int] = []
    offset = 0
    for cardinality in cardinalities:
        no_effect_probabilities = definition.values[offset : offset + cardinality, -1]
        state_order = np.argsort(no_effect_probabilities, kind="stable").tolist()
        strengths += state_order
        rows += [offset + state for state in state_order]
        offset += cardinality
    rows.append(offset)  # The leak.
    SubElement(element, "strengths").text = " ".join(map(str, strengths))
    SubElement(element, "parameters").text = serialize_floats(definition.values[rows])


def _add_layout(genie: Element, network: Network, id_by_name: dict[str, str]) -> None:
    """Add each node's caption, style and position. A node is drawn in the row below its lowest parent."""
    row_by_name: dict[str, int] = {}
    node_count_by_row = Counter[int]()
    for name, variable in network.variables.items():
        row = max((row_by_name[parent] + 1 for parent in variable.parents), default=0)
        left = _NODE_GAP_PIXELS + node_count_by_row[row] * (_NODE_WIDTH_PIXELS + _NODE_GAP_PIXELS)
        top = _NODE_GAP_PIXELS + row * (_NODE_HEIGHT_PIXELS + _NODE_GAP_PIXELS)
        row_by_name[name] = row
        node_count_by_row[row] += 1
        node = SubElement(genie, "node", id=id_by_name[name])
        SubElement(node, "name").text = name if name.isprintable() else id_by_name[name]
        SubElement(node, "interior", color="e5f6f7")
        SubElement(node, "outline", color="000080")
        SubElement(node, "font", color="000000", name="Arial", size="8")
        SubElement(node, "position").text = f"{left} {top} {left + _NODE_WIDTH_PIXELS} {top + _NODE_HEIGHT_PIXELS}"
