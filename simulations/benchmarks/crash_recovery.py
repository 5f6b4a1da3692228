"""Crash test: kills a server at random times while clients write to it, then checks for lost and duplicated writes."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Event

from harness import start_server_process
from stratagem.agent import Decision, Report, Settings
from stratagem.agent.advisor import Feedback, Offers, Rules
from stratagem.services import Client
from stratagem.simulations import example

_ADVISOR_NAME = "a"
_OFFERS = Offers.parse({"cases": {"candidate": ["ana", "ben"], "fit": [0.4, 0.6]}})
# A likelihood is not idempotent, so applying the first report twice would change the decisions.
_REPORTS = [
    Report(step=1, likelihoods={"boats": {"true": 2, "false": 1}}),
    *(Report(step=step, done={}) for step in range(1, 6)),
]
_MAX_UPTIME_SECONDS = 0.5
_RETRY_TIMEOUT_SECONDS = 120


@dataclass
class AcknowledgedWrites:
    """The writes that the server acknowledged to one client."""

    decisions_by_run: dict[str, list[Decision]] = field(default_factory=dict)
    deleted_run_ids: set[str] = field(default_factory=set)
    feedback_count: int = 0

    @property
    def write_count(self) -> int:
        """The number of writes. Each feedback follows a stored ranking."""
        decision_count = sum(map(len, self.decisions_by_run.values()))
        return decision_count + len(self.deleted_run_ids) + 2 * self.feedback_count


def run_crash_test(store: str, kill_count: int, seed: int = 0, writer_count: int = 4) -> tuple[int, list[str]]:
    """Return the number of acknowledged writes, and a description of each one that the store has wrong."""
    rng = random.Random(seed)
    stop_event = Event()
    with ThreadPoolExecutor(writer_count) as executor:
        try:
            with start_server_process(store) as (_, address):
                clients = [Client(address, patience=_RETRY_TIMEOUT_SECONDS) for _ in range(writer_count)]
                for client in clients:
                    client.advisors.create(_ADVISOR_NAME, Rules(retrain_after=0))
                writers = [
                    executor.submit(_write_until_stopped, client, stop_event, uses_stream=index % 2 == 1)
                    for index, client in enumerate(clients)
                ]
                time.sleep(rng.uniform(0, _MAX_UPTIME_SECONDS))
            for _kill in range(kill_count - 1):
                with start_server_process(store, listen=address):
                    clients[0].advisors.list_models(_ADVISOR_NAME)  # Returns once the clients have reconnected.
                    time.sleep(rng.uniform(0, _MAX_UPTIME_SECONDS))
        finally:
            stop_event.set()
        with start_server_process(store, listen=address):
            acknowledged = [writer.result() for writer in writers]
            errors = list(_audit_store(clients[0], acknowledged))
    for client in clients:
        client.close()
    return sum(writes.write_count for writes in acknowledged), errors


def _write_until_stopped(client: Client, stop_event: Event, *, uses_stream: bool) -> AcknowledgedWrites:
    """Repeat a cycle of one whole run and one feedback, and delete every third run."""
    mission = example("seaport")
    writes = AcknowledgedWrites()
    while not stop_event.is_set():
        run = client.start_run(mission, Settings(seed=len(writes.decisions_by_run) % 7))
        if uses_stream:
            decisions = [Decision.model_validate(response) for response in client.drive_run(run.id, _REPORTS)]
        else:
            decisions = [client.observe(run.id, report) for report in _REPORTS]
        writes.decisions_by_run[run.id] = [run.decision, *decisions]
        (ranking,) = client.advisors.rank(_ADVISOR_NAME, _OFFERS)
        feedback = Feedback(ranking_id=ranking.id, chosen=["ana"])
        writes.feedback_count += client.advisors.submit_feedback(_ADVISOR_NAME, feedback).added
        if len(writes.decisions_by_run) % 3 == 0:
            client.delete_run(run.id)
            writes.deleted_run_ids.add(run.id)
    return writes


def _audit_store(client: Client, acknowledged: list[AcknowledgedWrites]) -> Iterator[str]:
    """Yield a description of each difference between the store and the acknowledged writes."""
    expected_runs = {
        run_id: decisions
        for writes in acknowledged
        for run_id, decisions in writes.decisions_by_run.items()
        if run_id not in writes.deleted_run_ids
    }
    stored_run_ids = set(client.list_runs())
    for run_id in stored_run_ids ^ expected_runs.keys():
        yield f"run {run_id} was lost, started twice, or restored after its deletion"
    for run_id in stored_run_ids & expected_runs.keys():
        if [update.decision for update in client.watch_run(run_id)] != expected_runs[run_id]:
            yield f"run {run_id} has other decisions than those acknowledged"

    sent_count = sum(len(writes.decisions_by_run) for writes in acknowledged)
    acknowledged_count = sum(writes.feedback_count for writes in acknowledged)
    stored_count = client.advisors.list_models(_ADVISOR_NAME).decisions
    if not sent_count == acknowledged_count == stored_count:
        yield f"{sent_count} feedbacks were sent, {acknowledged_count} acknowledged and {stored_count} stored"
