"""The `Client` class, with the spectrum, model and platform status calls."""

import os
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from radioscape.client.connection import Tls
from radioscape.client.invoker import RpcInvoker
from radioscape.client.maps import MapsClient
from radioscape.client.schedule import PlansClient, ScheduleClient
from radioscape.client.tracking import TrackingClient
from radioscape.rpc.common import DEFAULT_PORT, split_file
from radioscape.v1 import classifier_pb2 as api
from radioscape.v1 import platform_pb2
from radioscape.v1.classifier_pb2_grpc import ClassifierServiceStub
from radioscape.v1.ingest_pb2 import StreamSpectrumRequest, StreamSpectrumResponse
from radioscape.v1.platform_pb2_grpc import PlatformServiceStub
from radioscape.v1.spectrum_pb2 import Source

if TYPE_CHECKING:  # these modules are slow to import, so only the calls that need them do
    from radioscape.spectrum.recording import Recording, RecordingInput
    from radioscape.spectrum.results import Classification

BandHz = tuple[float, float] | None
_MIN_CLASSIFY_SAMPLES_PER_S = 1e6  # assumed worst-case throughput, which sets the deadline of `classify`


class Client:
    """A connection to a platform, or to one of its services. It is thread-safe, and a context manager.

    Calls raise `InputError` for invalid input, `ServerError` if the server rejects or fails them, and
    `UnavailableError` if it is unreachable. A naive datetime is local time.

    Parameters
    ----------
    server
        HOST:PORT, in which `{service}` is replaced by the name of each call's service. The default is
        RADIOSCAPE_SERVER, or else the local platform.
    token
        The bearer token. The default is from the environment.
    tls
        `Tls` files, or whether to use TLS. The default is from the environment.
    timeout_s
        The deadline of an ordinary call, in seconds.
    patience_s
        How long to retry an unreachable server, in seconds.

    Attributes
    ----------
    maps, tracking, schedule, plans
        The calls for radio maps, sensor networks, receivers and sensors' tuning plans.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        timeout_s: float = 30.0,
        patience_s: float = 60.0,
    ) -> None:
        self.server = server or os.environ.get("RADIOSCAPE_SERVER") or f"127.0.0.1:{DEFAULT_PORT}"
        self._invoker = RpcInvoker(self.server, token, tls, timeout_s, patience_s)
        self._classifier = ClassifierServiceStub(self._invoker.channel)
        self._platform = PlatformServiceStub(self._invoker.channel)
        self.maps = MapsClient(self._invoker)
        self.plans = PlansClient(self._invoker)
        self.tracking = TrackingClient(self._invoker)
        self.schedule = ScheduleClient(self._invoker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection and end every open `watch`."""
        self._invoker.close()

    def classify(
        self,
        recording: "RecordingInput",
        models: Sequence[str] = (),
        *,
        sample_rate_hz: float | None = None,
        center_hz: float | None = None,
        classes: Collection[str] | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> "Classification":
        """Classify a recording on the server.

        Parameters
        ----------
        recording, sample_rate_hz, center_hz, classes, progress
            As for `radioscape.classify`.
        models
            The names or versions of stored models. The default is the server's active models.

        Returns
        -------
        Classification
        """
        from radioscape.client.spectrum import classify_remotely
        from radioscape.spectrum.recording import convert_to_recording

        recording = convert_to_recording(recording, sample_rate_hz, center_hz)
        sample_count = recording.sample_count
        timeout_s = None
        if sample_count is not None:
            processing_s = sample_count / _MIN_CLASSIFY_SAMPLES_PER_S
            timeout_s = self._invoker.timeout_s + self._invoker.retry_timeout_s + processing_s
        call = partial(
            self._invoker.create_raw_call("ClassifierService/Classify", api.ClassifyResponse), timeout=timeout_s
        )
        attempt = partial(classify_remotely, call, recording, models, classes or (), progress)
        return self._invoker.run_with_retries(attempt, may_repeat=sample_count is not None)

    def stream(
        self,
        recording: "Recording",
        sensor: str,
        *,
        paced: bool = False,
        live: bool = False,
        raw: bool = False,
        start_time: datetime | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> int:
        """Send a recording to the ingest service, and wait until it is stored.

        Parameters
        ----------
        recording
            The samples.
        sensor
            The sensor name under which the results are published.
        paced
            Send at the recording's sample rate, instead of as fast as possible.
        live
            Under overload, drop the oldest data instead of slowing the stream.
        raw
            Send I/Q samples, instead of spectrograms computed by the client.
        start_time
            The time of the first sample. The default is the SigMF date of a recording that is not `live`, or else now.
        progress
            Called with the number of samples stored so far.

        Returns
        -------
        int
            The number of samples.
        """
        from radioscape.client.resend import ResendBuffer
        from radioscape.client.spectrum import generate_iq_messages, generate_spectrogram_messages

        source = Source(
            sensor=sensor,
            stream_id=uuid.uuid4().hex,
            sample_rate_hz=recording.sample_rate_hz,
            live=live,
            simulated=recording.simulated,
            bandwidth_hz=recording.bandwidth_hz or 0,
        )
        if live:  # live samples get the current time, not the recording's capture times
            recording = replace(recording, origin=None)
        if raw:
            messages = generate_iq_messages(recording, paced, start_time)
        else:
            messages = generate_spectrogram_messages(recording, paced, start_time, live)
        call = self._invoker.create_raw_call("IngestService/StreamSpectrum", StreamSpectrumResponse)
        first_request = StreamSpectrumRequest(source=source).SerializeToString()
        resend_buffer = ResendBuffer(messages, live, lambda response: (response.stored_sample, response.resume_sample))
        return resend_buffer.send(call, first_request, self._invoker.create_retrier(), progress or (lambda _: None))

    def watch(
        self,
        sensors: Sequence[str] = (),
        technologies: Sequence[str] = (),
        *,
        min_probability: float = 0.0,
        band_hz: BandHz = None,
        include_quiet: bool = False,
        resume_token: str = "",
        check_names: bool = True,
    ) -> Iterator[api.WatchResponse]:
        """Stream sightings until the client is closed, resuming after any outage.

        Parameters
        ----------
        sensors, technologies
            The sensor names and technologies to include. The default is all.
        min_probability
            The minimum probability of a burst, from 0 to 1.
        band_hz
            (low, high) in Hz. Only bursts that overlap this band are included.
        include_quiet
            Also include intervals that have no bursts.
        resume_token
            A response's token, to resume after it, or "0" for the oldest retained result. The default is from now.
        check_names
            Issue an `InputWarning` for each of `sensors` that the server does not have yet.

        Returns
        -------
        Iterator[WatchResponse]
        """
        request = api.WatchRequest(
            sensors=sensors,
            technologies=technologies,
            min_probability=min_probability,
            band=_encode_band(band_hz),
            include_quiet=include_quiet,
            resume_token=resume_token,
        )
        responses = self._invoker.watch(self._classifier.Watch, request)

        def list_names(**options: Any) -> list[str]:
            status = self._platform.GetStatus(platform_pb2.GetStatusRequest(), **options)
            return [sensor.source.sensor for sensor in status.sensors]

        if sensors and check_names:
            return self._invoker.warn_of_unknown_names(responses, "sensor", sensors, list_names)
        return responses

    def watch_pictures(self, sensor: str) -> Iterator[api.Picture]:
        """Stream a sensor's spectrogram until the client is closed.

        Parameters
        ----------
        sensor
            The sensor name.

        Returns
        -------
        Iterator[Picture]
            Downsampled spectrograms. Some are dropped if the consumer is slow, or during an outage.
        """
        responses = self._invoker.subscribe(self._classifier.WatchPictures, api.WatchPicturesRequest(sensor=sensor))
        return (response.picture for response in responses if response.HasField("picture"))

    def occupancy(
        self, sensor: str, start_time: datetime | None = None, end_time: datetime | None = None
    ) -> list[api.OccupancyMinute]:
        """Return a sensor's channel occupancy for each minute.

        Parameters
        ----------
        sensor
            The sensor name.
        start_time, end_time
            The time range. The default is the last hour.

        Returns
        -------
        list[OccupancyMinute]
        """
        request = api.GetOccupancyRequest(sensor=sensor)
        minutes = []
        for field, time_value in ((request.start_time, start_time), (request.end_time, end_time)):
            if time_value is not None:
                field.FromDatetime(time_value.astimezone())
        while True:
            response = self._invoker.call_unary(self._classifier.GetOccupancy, request)
            minutes += list(response.minutes)
            if not response.HasField("next_start_time"):
                return minutes
            request.start_time.CopyFrom(response.next_start_time)

    def upload_model(self, content: bytes) -> api.Model:
        """Store a model on the server, without activating it.

        Parameters
        ----------
        content
            The bytes of the model file.

        Returns
        -------
        Model
            The metadata of the stored model, including its version.
        """
        requests = [api.UploadModelRequest(content=chunk) for chunk in split_file(content)]
        return self._invoker.call_client_stream(self._classifier.UploadModel, requests).model

    def list_models(self) -> api.ListModelsResponse:
        """Return the stored models, and the active model of each band.

        Returns
        -------
        ListModelsResponse
        """
        return self._invoker.call_unary(self._classifier.ListModels, api.ListModelsRequest())

    def activate_model(self, model: str, band_hz: BandHz = None) -> list[api.Activation]:
        """Activate a stored model.

        Parameters
        ----------
        model
            The model's version or name.
        band_hz
            (low, high) in Hz: the center frequencies to use the model for. None sets the default model.

        Returns
        -------
        list[Activation]
            The current activations.
        """
        request = api.ActivateModelRequest(model=model, band=_encode_band(band_hz), request_id=uuid.uuid4().hex)
        return list(self._invoker.call_unary(self._classifier.ActivateModel, request).activations)

    def roll_back_model(self, band_hz: BandHz = None) -> list[api.Activation]:
        """Undo the last activation of a model.

        Parameters
        ----------
        band_hz
            (low, high) in Hz, as given to `activate_model`. None selects the default model.

        Returns
        -------
        list[Activation]
            The current activations.
        """
        request = api.RollBackModelRequest(band=_encode_band(band_hz), request_id=uuid.uuid4().hex)
        return list(self._invoker.call_unary(self._classifier.RollBackModel, request).activations)

    def delete_model(self, version: str) -> None:
        """Delete a stored model.

        Parameters
        ----------
        version
            The model's version, from `list_models`.
        """
        self._invoker.call_unary(
            self._classifier.DeleteModel, api.DeleteModelRequest(version=version, request_id=uuid.uuid4().hex)
        )

    def status(self) -> platform_pb2.GetStatusResponse:
        """Return the status of the platform's replicas, queues, sensors and sites.

        Returns
        -------
        GetStatusResponse
        """
        return self._invoker.call_unary(self._platform.GetStatus, platform_pb2.GetStatusRequest())

    def dead_letters(self) -> list[platform_pb2.ListDeadLettersResponse]:
        """Return the messages that the services could not process.

        Returns
        -------
        list[ListDeadLettersResponse]
            The queue, time, cause and payload of each message.
        """
        return self._invoker.call_server_stream(self._platform.ListDeadLetters, platform_pb2.ListDeadLettersRequest())


def _encode_band(band_hz: BandHz) -> api.Band | None:
    return None if band_hz is None else api.Band(low_hz=band_hz[0], high_hz=band_hz[1])
