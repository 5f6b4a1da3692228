"""The command tree, which maps each command name to its function, and the parsing of a command line against it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from cyclopts import App, CycloptsError, Parameter

from stratagem.cli.commands import (
    advisor,
    backup,
    conversion,
    demo,
    missions,
    networks,
    planning,
    policies,
    runs,
    simulation,
)
from stratagem.cli.commands.advisor_options import MULTI_VALUE_FLAGS
from stratagem.cli.usage_errors import format_usage_error

_Command = Callable[..., None]

_COMMANDS: dict[str, _Command] = {
    "demo": demo.run_demo,
    "init": missions.create_starter_mission,
    "check": missions.check_file,
    "schema": missions.print_schema,
    "plan": planning.find_plan,
    "evaluate": planning.evaluate_plan,
    "explain": planning.explain_plan,
    "contingencies": planning.list_contingencies,
    "solve": policies.solve_policy,
    "run": runs.execute_run,
    "simulate": simulation.simulate_mission,
    "replay": runs.replay_log,
    "refit": runs.refit_mission,
    "watch": runs.watch_run,
    "query": networks.query_network,
    "learn": networks.learn_network,
    "convert": conversion.convert_file,
    "backup": backup.copy_store,
}
_ADVISOR_COMMANDS: dict[str, _Command] = {
    "train": advisor.train_model,
    "rank": advisor.rank_candidates,
    "assign": advisor.assign_candidates,
    "create": advisor.create_advisor,
    "import": advisor.import_decisions,
    "feedback": advisor.submit_feedback,
    "retrain": advisor.retrain_model,
    "versions": advisor.list_versions,
    "restore": advisor.restore_version,
    "delete": advisor.delete_advisor,
}
# The usage lines of the commands with optional arguments, which Cyclopts would show as [ARGS].
_USAGE_BY_COMMAND: dict[_Command, str] = {
    missions.create_starter_mission: "Usage: stratagem init [FILE]",
    planning.explain_plan: "Usage: stratagem explain [OPTIONS] (MISSION [PLAN.json] | --id NAME)",
    runs.refit_mission: "Usage: stratagem refit [OPTIONS] MISSION [LOG...]",
    advisor.rank_candidates: "Usage: stratagem advisor rank [OPTIONS] MODEL [CASES.csv]",
    advisor.assign_candidates: "Usage: stratagem advisor assign [OPTIONS] MODEL [CASES.csv]",
    advisor.submit_feedback: "Usage: stratagem advisor feedback [OPTIONS] NAME RANKING_ID [CANDIDATE...]",
}

# A value is never read as JSON, there are no --no-* or --empty-* flags, and the last of a repeated option applies.
_PARAMETER_DEFAULTS = Parameter(json_dict=False, json_list=False, negative=(), allow_repeating=True, show_default=False)


class UsageError(Exception):
    """The command line does not match the signature of any command."""


def build_app() -> App:
    """Return the application with all its commands."""
    app = App(
        name="stratagem",
        help="A decision agent for missions under uncertainty.",
        help_format="plaintext",
        version_flags=(),
        default_parameter=_PARAMETER_DEFAULTS,
    )
    _register_commands(app, _COMMANDS)
    advisor_app = App(name="advisor", help="Rank the candidates for each job, and learn from feedback.")
    app.command(advisor_app, name="advisor")
    _register_commands(advisor_app, _ADVISOR_COMMANDS)
    # Its options come from the server's settings model, whose import is slow, so the module is loaded on demand.
    app.command("stratagem.cli.commands.server:run_service", name="serve", help="Start the gRPC service.")
    app.register_install_completion_command(name="--install-completion")
    return app


def parse_command_line(arguments: Sequence[str]) -> Callable[[], object]:
    """Return the selected command, bound to its converted arguments. For `--help`, it prints the help page.

    Raises:
        UsageError: If the command is missing or unknown, or an argument is missing, unknown or malformed.
    """
    app = build_app()
    tokens = _defer_attached_lists(arguments)
    command_names, _, _ = app.parse_commands(tokens)
    help_command = " ".join(["stratagem", *command_names, "--help"])
    try:
        command, bound, _ = app.parse_args(tokens, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        valid_commands = list(_ADVISOR_COMMANDS) if command_names else [*_COMMANDS, "advisor", "serve"]
        message = format_usage_error(error, tokens, valid_commands)
        sentence = message if message.endswith("?") else f"{message}."
        raise UsageError(f"{sentence} See `{help_command}`.") from None
    if command == app.help_print and set(tokens).isdisjoint(app.help_flags):
        raise UsageError(f"a command is required. See `{help_command}`.")
    return partial(command, *bound.args, **bound.kwargs)


def _register_commands(app: App, commands: Mapping[str, _Command]) -> None:
    """Add `commands` to `app`. The help page lists them in this order."""
    for position, (name, function) in enumerate(commands.items()):
        app.command(function, name=name, sort_key=position, usage=_USAGE_BY_COMMAND.get(function))


def _defer_attached_lists(arguments: Sequence[str]) -> list[str]:
    """Move each `--flag=value` of a multi-value option behind the positional arguments that follow it.

    That form takes exactly one value, but Cyclopts would add the following positional arguments to the list.
    """
    tokens = list(arguments)
    prefixes = tuple(f"{flag}=" for flag in MULTI_VALUE_FLAGS)
    for index in range(len(tokens) - 1):
        if tokens[index] == "--":
            break
        if tokens[index].startswith(prefixes) and not tokens[index + 1].startswith("-"):
            tokens.insert(index, tokens.pop(index + 1))
    return tokens
