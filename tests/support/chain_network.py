"""A small Bayesian network in BIF: the chain a → b → c → d → e, in which b = yes requires a = yes."""

CHAIN_BIF = """network chain {}
variable a {type discrete [2] {no, yes};} variable b {type discrete [2] {no, yes};}
variable c {type discrete [3] {low, mid, high};} variable d {type discrete [2] {no, yes};}
variable e {type discrete [2] {no, yes};}
probability (a) {table 0.6 0.4;}  probability (b | a) {(no) 1 0; (yes) 0.2 0.8;}
probability (c | b) {(no) 0.5 0.3 0.2; (yes) 0.1 0.3 0.6;}
probability (d | c) {(low) 0.9 0.1; (mid) 0.5 0.5; (high) 0.3 0.7;}  probability (e | d) {(no) 0.7 0.3; (yes) 0.4 0.6;}
"""
