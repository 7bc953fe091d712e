"""Same-origin checks and tokens, which both servers share."""

import pytest

from mcan_jax.server import access
from mcan_jax.server.prediction_api import create_prediction_app
from tests.helpers.fake_predictor import create_image
from tests.helpers.servers import create_predictor, encode_png, run_server

PNG = encode_png(create_image())


@pytest.fixture(scope="module")
def client():
    with run_server(create_prediction_app(create_predictor())) as client:
        yield client


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example", "Origin": "http://localhost.other.example"},
        {"Host": "[oops"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_site_requests_return_403(client, headers):
    assert client.post("/predict", data=PNG, headers=headers).status_code == 403
    assert client.get("/openapi.json", headers=headers).status_code == 403


def test_same_origin_requests_and_cross_site_navigation_are_allowed(client):
    for host in (f"localhost:{client.port}", f"[::1]:{client.port}", "127.0.0.1"):
        assert client.post("/predict", data=PNG, headers={"Host": host, "Origin": f"http://{host}"}).ok
    response = client.get("/docs", headers={"Sec-Fetch-Site": "cross-site"})
    assert response.ok and "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_non_loopback_hosts_require_a_token(monkeypatch):
    monkeypatch.delenv(access.TOKEN_VARIABLE, raising=False)
    assert not any(map(access.resolve_token, ("127.0.0.1", "localhost", "::1")))
    tokens = {access.resolve_token(host) for host in ("0.0.0.0", "::", "192.0.2.1", "clinic.example")}
    assert len(tokens) == 4 and all(len(token) >= 32 for token in tokens)
    monkeypatch.setenv(access.TOKEN_VARIABLE, "custom")
    assert access.resolve_token("127.0.0.1") == access.resolve_token("0.0.0.0") == "custom"


def test_token_is_accepted_as_a_bearer_header_or_through_the_url():
    with run_server(create_prediction_app(create_predictor(), token="secret")) as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
            assert client.post("/predict", data=PNG, headers=headers).status_code == 401
        assert client.get("/docs?token=wrong").status_code == client.get("/static/dom.js").status_code == 401
        bearer_headers = {"Authorization": "Bearer secret", "Host": "clinic.example"}
        assert client.post("/predict", data=PNG, headers=bearer_headers).ok

        assert client.get("/docs?token=secret").url.endswith("/docs")
        assert client.post("/predict", data=PNG).ok
        assert client.post("/predict", data=PNG, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
