"""The child process that builds one map, with the method name as its argument.

It receives a survey's files. It sends `Build` messages, followed on success by the map file and its layout.
"""

import threading
import traceback
import warnings
from multiprocessing.connection import Connection

from radioscape_services.runtime.children import run_child_process

# Warnings are stored in the site's record, which every call reads.
_MAX_WARNINGS = 5
_MAX_WARNING_LENGTH = 500


def _run_build(pipe: Connection, files: list[bytes], method: str) -> None:
    from radioscape.errors import InputError, InputWarning, MissingExtraError
    from radioscape.rpc.radiomap import decode_survey_file
    from radioscape.v1 import radiomap_pb2 as messages
    from radioscape_services.mapper.map_files import describe_map, load_map
    from radioscape_services.mapper.merging import merge_surveys

    send_lock = threading.Lock()

    def send_status(build: messages.Build, *payloads: bytes) -> None:
        with send_lock:
            for data in (build.SerializeToString(), *payloads):
                pipe.send_bytes(data)

    def report_progress(fraction: float, stage: str) -> None:
        send_status(messages.Build(state=messages.BUILD_STATE_RUNNING, share_done=fraction, stage=stage))

    is_method_applicable = False  # once true, an InputError means that the survey is invalid
    try:
        from radioscape.radiomap.building import METHODS, build_map

        surveys, sentinels_dbm = zip(*map(decode_survey_file, files), strict=True)
        survey = merge_surveys(surveys)
        missing_dbm = next((value for value in sentinels_dbm[::-1] if value is not None), None)
        del surveys, files[:]
        is_method_applicable = method in METHODS and (method != "gp" or survey.has_coordinates)
        with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught_warnings:
            content = build_map(survey, method, report_progress, missing_dbm).to_bytes()
        report_progress(1, "storing")
        map_file = describe_map(content, load_map(content))  # a map that cannot locate must never become the active one
    except InputError as error:
        send_status(
            messages.Build(
                state=messages.BUILD_STATE_BAD_INPUT, error=str(error), survey_discarded=is_method_applicable
            )
        )
    except MissingExtraError as error:
        send_status(messages.Build(state=messages.BUILD_STATE_MISSING_EXTRA, error=str(error)))
    except Exception as error:  # a build is deterministic, so a retry would fail too
        traceback.print_exc()
        send_status(
            messages.Build(state=messages.BUILD_STATE_FAILED, error=f"{type(error).__name__}; see the mapper's log")
        )
    else:
        result = messages.Build(state=messages.BUILD_STATE_SUCCEEDED, map=map_file.metadata)
        input_warnings = [
            str(warning.message) for warning in caught_warnings if issubclass(warning.category, InputWarning)
        ]
        result.warnings.extend(message[:_MAX_WARNING_LENGTH] for message in input_warnings[:_MAX_WARNINGS])
        send_status(result, content, map_file.layout.SerializeToString())


if __name__ == "__main__":
    run_child_process(_run_build)
