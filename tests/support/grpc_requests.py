"""Mission texts and requests for tests that use the generated gRPC stubs."""

from tests.support.environment import PROJECT_ROOT

SEAPORT_TEXT = (PROJECT_ROOT / "simulations/missions/seaport.yaml").read_text()
CAMPAIGN_TEXT = (PROJECT_ROOT / "simulations/benchmarks/campaign/l-1.yaml").read_text()
CAMPAIGN_HORIZON = 30

ENDLESS_SEARCH_FIELDS = {"mission_text": CAMPAIGN_TEXT, "settings": {"seconds": 3600, "genetics": {"patience": 10**6}}}
"""Request fields for a search that runs until it is cancelled."""
