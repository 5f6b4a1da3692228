"""Mutation fuzzing of every RPC: an invalid request gets a client-error status, and the server keeps working."""

import math
import random

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor

from harness import start_server_process
from stratagem.agent import LocalAgent
from stratagem.agent.advisor import Offers, Table, parse_rules
from stratagem.services.grpc_config import MAX_MESSAGE_BYTES, RPCS
from stratagem.services.proto_conversion import encode_message
from stratagem.simulations import example
from tests.support.synthetic_choice_data import generate_choice_data

CLIENT_ERROR_CODES = {"INVALID_ARGUMENT", "FAILED_PRECONDITION", "NOT_FOUND", "ALREADY_EXISTS"}
CREATING_RPC_NAMES = ("StartRun", "CreateAdvisor")
MUTANTS_PER_RPC = 60
EDGE_STRINGS = ["", " ", "\0", "x" * 300, "雨", "prev.", "<a>", "nan", "-1", "true", "{", "a\nb"]
EDGE_VALUES_BY_TYPE = {
    FieldDescriptor.TYPE_STRING: EDGE_STRINGS,
    FieldDescriptor.TYPE_BYTES: [b"", b"\x1f\x8b", b"<", b"\xff" * 9],
    FieldDescriptor.TYPE_DOUBLE: [math.nan, math.inf, -math.inf, -1.0, 0.0, 1e308, 5e-324],
    FieldDescriptor.TYPE_INT32: [0, -1, 2**31 - 1, -(2**31)],
    FieldDescriptor.TYPE_INT64: [0, -1, 2**63 - 1],
    FieldDescriptor.TYPE_BOOL: [False, True],
    FieldDescriptor.TYPE_ENUM: [0],
}
NETWORK_BIF = b"""network pair {}
variable a {type discrete [2] {no, yes};}
variable d {type discrete [2] {no, yes};}
probability (a) {table 0.6 0.4;}
probability (d | a) {(no) 0.9 0.1; (yes) 0.2 0.8;}
"""
# Each level doubles the size of the document that its aliases expand to.
NESTED_ALIASES_YAML = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def build_valid_fields():
    """Return the fields of one valid request for each RPC."""
    settings = {"settings": {"seconds": 0.01}}
    planning = {"mission": example("seaport")} | settings
    steps = [{"advance": "true"}] * 5
    run = {"run_id": "a"}
    report = {"step": 1, "observed": {"boats": "true"}, "what_if": True}
    amendment = {"pin": {"step": 2, "act": {"advance": "true"}}, "set": {"budget": 4}, "what_if": True}
    advisor = {"advisor": "a"}
    rules = parse_rules("{soft: {skill: {job: skill, scale: [0, 1]}}, retrain_after: 0}")
    table = Table.parse(generate_choice_data(0, 2)[0])
    policy_file = LocalAgent().solve(example("seaport")).policy_file
    return {
        "Plan": planning,
        "StreamPlans": planning,
        "Evaluate": planning | {"steps": steps, "requirement": {"level": 0.5}},
        "Explain": planning | {"inquiry": {"plan": {"steps": steps}, "topics": ["actions"]}},
        "PlanContingencies": planning | {"scope": {"rows": 1}},
        "Solve": planning | {"policy_file": policy_file},
        "StreamSolve": planning,
        "Query": settings | {"network": NETWORK_BIF, "question": {"nodes": ["a"], "given": {"d": "yes"}}},
        "StartRun": planning | run,
        "Observe": run | {"report": report},
        "AmendRun": run | {"amendment": amendment},
        "DriveRun": run | {"report": report},
        "WatchRun": run,
        "ExplainRun": run | settings,
        "ExportMission": run,
        "RefitMission": planning,
        "GetRun": run,
        "ListRuns": {"page_size": 2},
        "DeleteRun": {"run_id": "none"},
        "CreateAdvisor": advisor | {"rules": rules},
        "Rank": advisor | {"offers": Offers(cases=table)},
        "Assign": advisor | {"offers": Offers(cases=table), "quotas": {"default_capacity": 2}},
        "SubmitFeedback": advisor | {"feedback": {"ranking_id": "none", "chosen": ["job0"]}},
        "ImportDecisions": advisor | {"decisions": table},
        "Retrain": advisor,
        "ListModels": advisor,
        "RestoreModel": advisor,
        "DeleteAdvisor": {"advisor": "none"},
    }


VALID_FIELDS_BY_RPC = build_valid_fields()
LOOKUP_FIELDS = [
    (rpc_name, field)
    for rpc_name, fields in VALID_FIELDS_BY_RPC.items()
    for field in ("run_id", "advisor")
    if field in fields and rpc_name not in CREATING_RPC_NAMES
]


def build_request(rpc_name, **changed_fields):
    return encode_message(RPCS[rpc_name].request_type, **VALID_FIELDS_BY_RPC[rpc_name] | changed_fields)


def mutate_message(message, rng):
    """Clear one field at any depth, give it an edge value, or repeat its entries. Fields that are set are preferred."""
    set_fields = [field for field, _ in message.ListFields()]
    fields = set_fields if set_fields and rng.random() < 0.75 else message.DESCRIPTOR.fields
    if not fields:
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        mutate_map(value, field, rng)
    elif field.is_repeated and field.message_type:
        mutate_message(rng.choice(list(value)) if value and rng.random() < 0.8 else value.add(), rng)
    elif field.is_repeated:
        new_entries = [rng.choice(EDGE_VALUES_BY_TYPE[field.type])] * rng.choice([1, 1, 2, 500])
        value[rng.randrange(len(value) + 1) :] = new_entries
    elif field.message_type:
        value.SetInParent()
        mutate_message(value, rng)
    else:
        setattr(message, field.name, rng.choice(EDGE_VALUES_BY_TYPE[field.type]))


def mutate_map(mapping, field, rng):
    """Mutate the value of an existing key, or add one under an edge key."""
    key_field, value_field = field.message_type.fields
    key = rng.choice(sorted(mapping) if mapping and rng.random() < 0.8 else EDGE_VALUES_BY_TYPE[key_field.type])
    if value_field.message_type:
        mutate_message(mapping[key], rng)
    else:
        mapping[key] = rng.choice(EDGE_VALUES_BY_TYPE[value_field.type])


@pytest.fixture(scope="module")
def get_status_code(tmp_path_factory):
    """A function that sends a message or raw bytes to a server process, and returns the status code's name."""
    store = str(tmp_path_factory.mktemp("invalid") / "runs.db")
    with (
        start_server_process(store, "--max-seconds", "0.05") as (_, address),
        grpc.insecure_channel(address, [("grpc.max_send_message_length", -1)]) as channel,
    ):

        def send_request(rpc_name, request):
            data = request if isinstance(request, bytes) else request.SerializeToString()
            call = channel.stream_stream(RPCS[rpc_name].path)(iter([data]), timeout=20)
            try:
                if rpc_name == "WatchRun":  # The stream stays open while the run does.
                    next(call, None)
                else:
                    list(call)
            except grpc.RpcError as rpc_error:
                return rpc_error.code().name
            call.cancel()
            return "OK"

        assert [send_request(name, build_request(name)) for name in CREATING_RPC_NAMES] == ["OK", "OK"]
        yield send_request
        assert send_request("Observe", build_request("Observe")) == "OK"


@pytest.mark.parametrize("rpc_name", RPCS)
def test_mutated_request_causes_no_server_error(get_status_code, rpc_name):
    rng = random.Random(rpc_name)
    allowed_codes = {"OK", *CLIENT_ERROR_CODES}
    if rpc_name in ("StartRun", "Retrain"):  # These have no partial result when --max-seconds runs out.
        allowed_codes.add("CANCELLED")
    codes = set()
    for _ in range(MUTANTS_PER_RPC):
        request = build_request(rpc_name)
        for _ in range(rng.choice([1, 1, 2, 4])):
            mutate_message(request, rng)
        code = get_status_code(rpc_name, request)
        assert code in allowed_codes, request
        codes.add(code)
    assert codes & CLIENT_ERROR_CODES


@pytest.mark.parametrize("rpc_name", RPCS)
def test_undecodable_request_is_invalid(get_status_code, rpc_name):
    assert get_status_code(rpc_name, b"\xff\xff\xff") == "INVALID_ARGUMENT"


@pytest.mark.parametrize(("rpc_name", "field"), LOOKUP_FIELDS)
def test_unknown_name_is_not_found(get_status_code, rpc_name, field):
    names = [f"{text}?" if text else "" for text in EDGE_STRINGS]
    assert {get_status_code(rpc_name, build_request(rpc_name, **{field: name})) for name in names} == {"NOT_FOUND"}


@pytest.mark.parametrize("rpc_name", [name for name, fields in VALID_FIELDS_BY_RPC.items() if "settings" in fields])
def test_time_limit_out_of_range_is_invalid(get_status_code, rpc_name):
    for seconds in (math.nan, math.inf, -1.0, 0.0, 1e308):
        assert get_status_code(rpc_name, build_request(rpc_name, settings={"seconds": seconds})) == "INVALID_ARGUMENT"


@pytest.mark.parametrize("step", [2, 6, 10**9])
def test_report_for_a_future_step_fails_a_precondition(get_status_code, step):
    assert get_status_code("Observe", build_request("Observe", report={"step": step})) == "FAILED_PRECONDITION"


def test_oversized_message_exhausts_a_resource(get_status_code):
    assert get_status_code("Plan", b"\0" * (MAX_MESSAGE_BYTES + 1)) == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize(
    "text",
    [NESTED_ALIASES_YAML, "[" * 100_000, "{horizon: 1000000000, goals: [{node: a}]}"],
    ids=["aliases", "nesting", "horizon"],
)
def test_mission_that_would_exhaust_memory_is_invalid(get_status_code, text):
    assert get_status_code("Plan", build_request("Plan", mission=None, mission_text=text)) == "INVALID_ARGUMENT"
