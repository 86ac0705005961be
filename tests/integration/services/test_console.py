import pytest
import urllib3

from tools.testing.processes import Platform

READ_TOKEN = "r" * 20
WRITE_TOKEN = "w" * 20
VALID_HEADERS = {"X-Radioscape": "1", "Authorization": f"Bearer {READ_TOKEN}"}


@pytest.fixture(scope="module")
def send_request(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("console")) as platform:
        tokens = {"read_token": READ_TOKEN, "write_token": WRITE_TOKEN, "token": WRITE_TOKEN}
        service = platform.serve("console", "scheduler", **tokens, console_hosts="radio.example", console_upload_mb=1)

        def send_request(path, headers, **body):
            url = f"http://127.0.0.1:{service.http_port}{path}"
            return urllib3.request("POST" if body else "GET", url, headers=headers, retries=False, **body)

        yield send_request


@pytest.mark.parametrize(
    ("header_overrides", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "radio.example", "Origin": "https://radio.example"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Radioscape": None}, 403),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": None}, 401),  # although the console's environment contains a token
    ],
)
def test_api_accepts_only_authenticated_same_origin_requests(send_request, header_overrides, status):
    response = send_request(
        "/api/system/status", {name: value for name, value in (VALID_HEADERS | header_overrides).items() if value}
    )
    assert response.status == status
    assert "Access-Control-Allow-Origin" not in response.headers


def test_read_token_cannot_override_receiver(send_request):
    response = send_request("/api/receivers/override", VALID_HEADERS, json={"receiver": "a", "awake": True})
    assert (response.status, response.json()["error"]) == (403, "SetOverride needs the write role")


@pytest.mark.parametrize(("token", "status"), [(READ_TOKEN, 403), (WRITE_TOKEN, 400)])
def test_survey_is_parsed_only_with_write_token(send_request, token, status):
    fields = {"site": "office", "existing": "replace", "file": ("office.csv", b"no survey")}
    response = send_request("/api/maps/survey", VALID_HEADERS | {"Authorization": f"Bearer {token}"}, fields=fields)
    assert (response.status, "office.csv" in response.json()["error"]) == (status, token == WRITE_TOKEN)


def test_malformed_or_oversized_request_is_rejected(send_request):
    assert send_request("/api/receivers/override", VALID_HEADERS, body=b"{").status == 400
    response = send_request("/api/receivers/override", VALID_HEADERS, body=b" " * 1_100_000)
    assert (response.status, "at most 1 MB" in response.json()["error"]) == (413, True)


def test_shared_port_serves_metrics_except_under_public_names_and_pages_cannot_be_framed(send_request):
    assert b"radioscape_serving" in send_request("/metrics", {"Host": "10.0.0.7:7651"}).data
    assert send_request("/metrics", {"Host": "Radio.example:443"}).status == 404
    assert "frame-ancestors 'none'" in send_request("/", {}).headers["Content-Security-Policy"]
