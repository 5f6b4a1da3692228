"""One small network in every file format, and a comparable summary of any network.

In the "lawn" network, `wet` depends on `rain` (2 states) and then on `wind` (3 states).
"""

from stratagem.agent.formats.networks.bayesian_network import compute_full_table

WET_TABLE = [[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.3, 0.7], [0.2, 0.8], [0.1, 0.9]]
LAWN_TEXT_BY_FORMAT = {
    "bif": """// a comment
network "lawn" { property source = http://example.org/a; }
variable rain { type discrete [ 2 ] { yes, no }; property position = (1, 2); }
variable wind { type discrete[3] {low mid high}; }
variable "wet" { type discrete [ 2 ] { "yes" "no" }; }
probability ( rain ) { table 0.2, 0.8; }
probability ( wind ) { default .5 .3 2e-1; }
probability ( wet | rain, wind ) { /* in any order */
  (no, high) 0.1, 0.9; (yes, low) 0.9, 0.1; (yes, mid) 0.8, 0.2; (no low) 0.3 0.7; (no, mid) 0.2, 0.8;
  default 0.7, 0.3;
}""",
    "javabayes": """network "lawn" { }
variable "rain" { type discrete[2] { "yes" "no" }; }
variable "wind" { type discrete[3] { "low" "mid" "high" }; }
variable "wet" { type discrete[2] { "yes" "no" }; }
probability ( "wet" "rain" "wind" ) { table 0.9 0.8 0.7 0.3 0.2 0.1  0.1 0.2 0.3 0.7 0.8 0.9 ; }
probability ( "rain" ) { table 0.2 0.8 ; }
probability ( "wind" ) { table 0.5 0.3 0.2 ; }""",
    "xmlbif": """<?xml version="1.0"?><!DOCTYPE BIF [<!ELEMENT BIF (NETWORK)*>]><BIF VERSION="0.3"><NETWORK>
<VARIABLE TYPE="nature"><NAME>wet</NAME><OUTCOME>yes</OUTCOME><!-- x --><OUTCOME>no</OUTCOME></VARIABLE>
<VARIABLE><NAME> rain </NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<VARIABLE><NAME>wind</NAME><OUTCOME>low</OUTCOME><OUTCOME>mid</OUTCOME><OUTCOME>high</OUTCOME></VARIABLE>
<DEFINITION><FOR>rain</FOR><TABLE>0.2 0.8</TABLE></DEFINITION>
<DEFINITION><FOR>wind</FOR><TABLE>0.5 0.3 0.2</TABLE></DEFINITION>
<DEFINITION><FOR>wet</FOR><GIVEN>rain</GIVEN><GIVEN>wind</GIVEN>
<TABLE>0.9 0.1 0.8 0.2 0.7 0.3 0.3 0.7 0.2 0.8 0.1 0.9</TABLE></DEFINITION></NETWORK></BIF>""",
    "net": """% a comment
class lawn { inputs = (); node_size = (80 40);
discrete node rain { label = "50% {wet}; or not"; states = ("yes" "no"); }
node wind { states = ("low" "mid" "high"); }
node wet { states = ("yes" "no"); }
potential (rain) { data = (2 8); experience = 10; }
potential (wind |) { data = (5 3 2); }
potential (wet | rain wind) { model_nodes = (); model_data = (if (rain == "yes", 1, 2)); data
 = (((9 1)(8 2) % rain=yes
 (7 3))((3 7)(2 8)(1 9))); }
}""",
    "xdsl": """<smile version="1.0" id="lawn"><nodes>
<cpt id="rain"><state id="yes"/><state id="no"/><probabilities>0.2 0.8</probabilities></cpt>
<cpt id="wind"><state id="low"/><state id="mid"/><state id="high"/><probabilities>0.5 0.3 0.2</probabilities></cpt>
<cpt id="wet"><state id="yes"/><state id="no"/><parents>rain wind</parents>
<probabilities>0.9 0.1 0.8 0.2 0.7 0.3 0.3 0.7 0.2 0.8 0.1 0.9</probabilities></cpt></nodes></smile>""",
    "dne": """// ~->[DNET-1]->~
bnet lawn { visual V1 { nodefont = font {shape= "Arial"; size= 9;}; };
define node Either { kind = NATURE; discrete = TRUE; states = (yes, no); };
node rain (Either) { parents = (); probs = (0.2, 0.8); title = "a // b; \\
  c"; };
node wind { statetitles = ("low", "mid", "high"); probs = (0.5, 0.3, 0.2); };
node note { kind = CONSTANT; };
node wet (Either) { parents = (rain, wind); probs = // yes no
 (((0.9, 0.1), (0.8, 0.2), (0.7, 0.3)), ((0.3, 0.7), (0.2, 0.8), (0.1, 0.9))); };
};""",
    "uai": "BAYES 3  2 3 2  3  3 0 1 2  1 0  1 1  12 .9 .1 .8 .2 .7 .3 .3 .7 .2 .8 .1 .9  2 .2 .8  3 .5 .3 .2",
}


def summarize_network(network, expand_tables=False):
    """Return a network's content as plain values that `==` can compare, optionally with noisy-MAX nodes expanded."""

    def summarize_definition(definition, variable):
        values = compute_full_table(network, variable).round(12) if expand_tables else definition.values
        row_counts = None if definition.row_counts is None else definition.row_counts.tolist()
        return definition.parents, values.tolist(), definition.formula, row_counts

    summaries = {}
    for name, variable in network.variables.items():
        definitions = [summarize_definition(definition, variable) for definition in variable.all_definitions]
        summaries[name] = (variable.states, variable.kind, variable.timing, variable.bin_edges, definitions)
    return network.slice_count, summaries


def format_xdsl_node(tag, name, parents="", body="", states="yes no", attributes=""):
    """Return an XDSL element. `parents` and `states` are separated by spaces, and `body` is its table or expression."""
    state_elements = "".join(f'<state id="{state}"/>' for state in states.split())
    body_tag = {"cpt": "probabilities", "utility": "utilities", "mau": "weights", "maux": "expression"}.get(tag)
    body_element = f"<{body_tag}>{body}</{body_tag}>" if body_tag else ""
    return f'<{tag} id="{name}" {attributes}>{state_elements}<parents>{parents}</parents>{body_element}</{tag}>'
