from gateway.config.tenants import TenantSettings
from gateway.frontends.status.event_report import describe_events
from gateway.telemetry.events import MAX_EVENTS, Event, PendingEvents
from gateway.tenants.tenant import Tenant

ADMIN = Tenant("ops", TenantSettings(admin=True))


def event(at, text, model="", kind="health", version="1", detail="", warning=False):
    return Event(at, kind, text, detail, warning, model, version * bool(model), "host:1")


def messages(events, tenant=ADMIN):
    return [each["message"] for each in describe_events(events, tenant)]


def test_events_that_wait_are_bounded_and_the_newest_are_kept():
    pending = PendingEvents()
    for n in range(MAX_EVENTS + 5):
        pending.add("health", str(n), "\n\udcff" + "x" * 5000)
    kept = pending.take()
    assert [int(each.text) for each in kept] == list(range(5, MAX_EVENTS + 5)) and not pending
    assert len(kept[0].detail.encode()) == 500


def test_many_models_at_once_are_one_line_so_the_restart_stays_in_view():
    events = [event(0, "Triton is restarted")]
    events += [event(1 + n / 100, "is healthy", f"m{n}") for n in range(200)]
    events += [event(4, "is hung", "m1", warning=True), event(5, "is healthy", "m1")]
    assert messages(events) == [
        'model "m1" version 1 is healthy',
        'model "m1" version 1 is hung',
        "200 models are healthy",
        "Triton is restarted",
    ]


def test_a_load_is_told_once_with_its_cause_if_the_gateway_made_it():
    events = [
        event(0, "was loaded", "a", "load"),
        event(0.1, "was loaded for an admin", "a", "load", version=""),
        event(1, "was unloaded", "a", "load"),
    ]
    assert messages(events) == [
        'model "a" version 1 was unloaded',
        'model "a" was loaded for an admin',
    ]


def test_a_tenant_gets_neither_other_models_nor_details():
    events = [event(1, "is failed", name, detail="its input") for name in ("own", "other")]
    found = describe_events(events, Tenant("ann", TenantSettings(models=["own"])))
    assert [(each["models"], each["detail"]) for each in found] == [(["own"], None)]
    assert describe_events(events, ADMIN)[0]["detail"] == "its input"
