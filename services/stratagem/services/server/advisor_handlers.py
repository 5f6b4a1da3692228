"""The handlers of `AdvisorService`. Each validates its request and calls the advisors; advisor.proto documents them."""

from stratagem.agent.advisor import Feedback, Offers, Quotas, Rules, Table, parse_rules
from stratagem.services.proto_conversion import decode_message
from stratagem.services.server.handler import CallContext, Handler, PoolName, ResponseFields
from stratagem.services.server.request_parsing import compute_idempotency_key
from stratagem.v1 import advisor_pb2


def _handle_create_advisor(context: CallContext, request: advisor_pb2.CreateAdvisorRequest) -> ResponseFields:
    if request.rules_text:
        rules = parse_rules(request.rules_text, "rules_text")
    else:
        rules = Rules.parse(decode_message(request.rules), ("rules",))
    request_id = compute_idempotency_key(request)
    return {"overview": context.agent.advisors.create(request.advisor, rules, request.replace, request_id)}


def _handle_rank(context: CallContext, request: advisor_pb2.RankRequest) -> ResponseFields:
    offers = Offers.parse(decode_message(request.offers), ("offers",))
    return {"rankings": context.agent.advisors.rank(request.advisor, offers, compute_idempotency_key(request))}


def _handle_assign(context: CallContext, request: advisor_pb2.AssignRequest) -> ResponseFields:
    offers = Offers.parse(decode_message(request.offers), ("offers",))
    quotas = Quotas.parse(decode_message(request.quotas), ("quotas",))
    return {"assignment": context.agent.advisors.assign(request.advisor, offers, quotas)}


def _handle_submit_feedback(context: CallContext, request: advisor_pb2.SubmitFeedbackRequest) -> ResponseFields:
    feedback = Feedback.parse(decode_message(request.feedback), ("feedback",))
    request_id = compute_idempotency_key(request)
    return {"receipt": context.agent.advisors.submit_feedback(request.advisor, feedback, request_id)}


def _handle_import_decisions(context: CallContext, request: advisor_pb2.ImportDecisionsRequest) -> ResponseFields:
    decisions = Table.parse(decode_message(request.decisions), ("decisions",))
    request_id = compute_idempotency_key(request)
    return {"receipt": context.agent.advisors.import_decisions(request.advisor, decisions, request_id)}


def _handle_retrain(context: CallContext, request: advisor_pb2.RetrainRequest) -> ResponseFields:
    request_id = compute_idempotency_key(request)
    return {"version": context.agent.advisors.retrain(request.advisor, context.token, request_id)}


def _handle_list_models(context: CallContext, request: advisor_pb2.ListModelsRequest) -> ResponseFields:
    return {"overview": context.agent.advisors.list_models(request.advisor)}


def _handle_restore_model(context: CallContext, request: advisor_pb2.RestoreModelRequest) -> ResponseFields:
    request_id = compute_idempotency_key(request)
    return {"overview": context.agent.advisors.restore_model(request.advisor, request.version, request_id)}


def _handle_delete_advisor(context: CallContext, request: advisor_pb2.DeleteAdvisorRequest) -> ResponseFields:
    context.agent.advisors.delete(request.advisor, compute_idempotency_key(request))
    return {}


ADVISOR_HANDLERS = {
    "CreateAdvisor": Handler(_handle_create_advisor, PoolName.DECISIONS),
    "Rank": Handler(_handle_rank, PoolName.DECISIONS),
    "Assign": Handler(_handle_assign, PoolName.PLANS),
    "SubmitFeedback": Handler(_handle_submit_feedback, PoolName.DECISIONS),
    "ImportDecisions": Handler(_handle_import_decisions, PoolName.PLANS),
    "Retrain": Handler(_handle_retrain, PoolName.PLANS),
    "ListModels": Handler(_handle_list_models, PoolName.READS),
    "RestoreModel": Handler(_handle_restore_model, PoolName.DECISIONS),
    "DeleteAdvisor": Handler(_handle_delete_advisor, PoolName.READS),
}
