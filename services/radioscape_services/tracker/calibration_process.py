"""The child process that calibrates one tracker. Its argument is the method.

The input is either one file of recordings, or a request, the site's record, and the links and the batch of each log
entry. The output is an error message, which is empty on success, followed by the tracker, its metadata and its layout.
"""

from multiprocessing.connection import Connection

from radioscape_services.runtime.children import run_child_process


def _run_calibration(pipe: Connection, files: list[bytes], method: str) -> None:
    from radioscape.errors import InputError
    from radioscape.rpc.tracking import decode_calibration_input, decode_nodes
    from radioscape.tracking.calibration import calibrate
    from radioscape.v1.tracker_pb2 import CalibrateRecordedRequest
    from radioscape.v1.tracking_pb2 import TrackedSite
    from radioscape_services.storage.networks import decode_logged_frames
    from radioscape_services.tracker.calibration import extract_recordings
    from radioscape_services.tracker.tracker_files import describe_tracker

    try:
        if len(files) == 1:
            recordings = decode_calibration_input(files[0])
        else:
            request = CalibrateRecordedRequest.FromString(files[0])
            site = TrackedSite.FromString(files[1])
            recordings = extract_recordings(
                request, decode_nodes(site.nodes), list(map(decode_logged_frames, files[2::2], files[3::2]))
            )
        file = describe_tracker(calibrate(*recordings, method).to_bytes())
    except InputError as error:
        return pipe.send_bytes(str(error).encode() or b"bad input")
    for data in (b"", file.content, file.metadata.SerializeToString(), file.layout.SerializeToString()):
        pipe.send_bytes(data)
    return None


if __name__ == "__main__":
    run_child_process(_run_calibration)
