"""Limits on fleets, replays and hop plans."""

from functools import partial

from radioscape.perception.tuner import Tuner
from radioscape.rpc.plans import MAX_TUNING_RANGES, encode_plan_report
from radioscape.scheduling.fleet import MAX_BANDS, MAX_FLEET_BYTES, MAX_KEY_PARTS, MAX_PRIORITIES, MAX_RECEIVERS
from radioscape.scheduling.hopping import MAX_SEGMENTS, Plan
from radioscape.scheduling.replay import MAX_SPAN_YEARS
from radioscape_services.scheduler.service import MAX_SERVER_RECEIVERS as MAX_SERVER_RECEIVERS
from tools.testing.limits.registry import command_case, server_case, write_file
from tools.testing.streams import build_fleet_toml


def prepare_replay(directory, fleet_toml, times_s=(0, 1), fleet_size_bytes=None):
    fleet_path = write_file(directory / "fleet.toml", fleet_toml, fleet_size_bytes)
    rows = "".join(f"{time_s},a\n" for time_s in times_s)
    return ["schedule", "replay", fleet_path, write_file(directory / "day.csv", "time_s,signal\n" + rows)]


@command_case(MAX_FLEET_BYTES / 1e6)
def violate_fleet_file_size_limit(directory):
    return prepare_replay(directory, build_fleet_toml("a"), fleet_size_bytes=2**33)


@command_case(MAX_RECEIVERS)
def violate_replay_receiver_count_limit(directory):
    return prepare_replay(directory, build_fleet_toml(*map(str, range(MAX_RECEIVERS + 1))))


@server_case(MAX_SERVER_RECEIVERS)
def violate_server_receiver_count_limit(server):
    return partial(server.client.schedule.set_fleet, build_fleet_toml(*map(str, range(MAX_SERVER_RECEIVERS + 1))))


@command_case(MAX_BANDS, is_slow=True)
def violate_band_count_limit(directory):
    return prepare_replay(directory, build_fleet_toml("a", extra=f"bands_hz = [{'[1e9,2e9],' * 190_000}]"))


@command_case(MAX_PRIORITIES, is_slow=True)
def violate_priority_count_limit(directory):
    priorities = "".join(f"s{index} = 1\n" for index in range(100_000))
    return prepare_replay(directory, build_fleet_toml("a", extra="[priority]\n" + priorities))


@command_case(MAX_KEY_PARTS)
def violate_dotted_key_depth_limit(directory):
    return prepare_replay(directory, "a." * 900_000 + "a = 1")


@command_case(None)  # Python's recursion limit
def violate_array_nesting_limit(directory):
    return prepare_replay(directory, "a = " + "[" * 1_900_000)


@command_case(MAX_SPAN_YEARS)
def violate_replay_time_span_limit(directory):
    return prepare_replay(directory, build_fleet_toml("a"), times_s=(0, 1_700_000_000, 1_700_000_001))


@server_case(MAX_SEGMENTS)
def violate_hop_segment_count_limit(server):
    server.client.plans.report(encode_plan_report("narrow", Tuner((), 1e5), Plan(1e9, 1e9), None, True))
    return lambda: server.client.plans.set("narrow", Plan(1e6, 9e11))


@server_case(MAX_TUNING_RANGES)
def violate_tuning_range_count_limit(server):
    tuner = Tuner(((1e6, 6e9),) * 100_000, 1e6)
    return lambda: server.client.plans.report(encode_plan_report("split", tuner, Plan(1e9, 1e9), None, True))
