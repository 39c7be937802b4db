"""Tokens and their providers: a real one, and a signer whose keys and faults a test chooses."""

import contextlib
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

from tests.support.servers import Server, free_port

ISSUER, AUDIENCE = "https://login.invalid", "triton"
_CURVES = {"ES256": ec.SECP256R1(), "ES384": ec.SECP384R1(), "ES512": ec.SECP521R1()}


def bearer(token, **more):
    return {"Authorization": f"Bearer {token}", **more}


class Provider(Server):
    """oidc-provider-mock. Each start gives it a new signing key."""

    def __init__(self, folder):
        port = free_port()
        self.issuer = f"http://127.0.0.1:{port}"
        self.settings = {"issuer": self.issuer, "audience": AUDIENCE}
        super().__init__(folder, [sys.executable, "-m", "oidc_provider_mock", "--port", port])

    def start(self):
        self.launch()
        self.wait_until(lambda: httpx.get(f"{self.issuer}/jwks", verify=False).is_success)
        return self

    def token(self, subject, audience=AUDIENCE, **claims):
        """Logs in as a browser would."""
        client = {"client_id": audience, "redirect_uri": self.issuer}
        with httpx.Client(base_url=self.issuer, verify=False, timeout=60) as http:
            http.put(f"/users/{subject}", json=claims).raise_for_status()
            query = client | {"response_type": "code", "scope": "openid"}
            back = http.post("/oauth2/authorize", params=query, data={"sub": subject})
            code = httpx.URL(back.headers["location"]).params["code"]
            form = client | {"grant_type": "authorization_code", "code": code, "client_secret": "x"}
            return http.post("/oauth2/token", data=form).json()["id_token"]


class Signer:
    def __init__(self, kid="one", algorithm="ES256", bits=2048, issuer=ISSUER):
        self.kid, self.algorithm, self.issuer = kid, algorithm, issuer
        if algorithm in _CURVES:
            self.private = ec.generate_private_key(_CURVES[algorithm])
        elif algorithm == "EdDSA":
            kind = ed448.Ed448PrivateKey if bits == 448 else ed25519.Ed25519PrivateKey
            self.private = kind.generate()
        else:
            self.private = rsa.generate_private_key(65537, bits)

    def jwk(self, private=False, **more):
        key = self.private if private else self.private.public_key()
        found = jwt.get_algorithm_by_name(self.algorithm).to_jwk(key, as_dict=True)
        found.pop("key_ops", None)
        return found | ({"kid": self.kid} if self.kid else {}) | more

    def claims(self, **claims):
        """A claim that is None is left out."""
        usual = {"iss": self.issuer, "aud": AUDIENCE, "sub": "ada", "exp": int(time.time()) + 86400}
        return {name: value for name, value in (usual | claims).items() if value is not None}

    def token(self, header=None, **claims):
        return self.sign(json.dumps(self.claims(**claims)).encode(), header)

    def sign(self, payload, header=None):
        header = ({"kid": self.kid} if self.kid else {}) | (header or {})
        return jwt.PyJWS().encode(payload, self.private, self.algorithm, header)


def key_set(*keys):
    return json.dumps({"keys": [k.jwk() if isinstance(k, Signer) else k for k in keys]}).encode()


class Site:
    """A provider's two documents. A page is bytes, a status, a URL to go to, or a function."""

    DISCOVERY = "/.well-known/openid-configuration"

    def __init__(self, tls=None):
        site, self.asked = self, []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                site.asked.append(self.path)
                page = site.pages.get(self.path, 404)
                page = page() if callable(page) else page
                with contextlib.suppress(ConnectionError):
                    self.send_response({bytes: 200, str: 302}.get(type(page), page))
                    self.send_header("Location", page if isinstance(page, str) else "")
                    self.end_headers()
                    self.wfile.write(page if isinstance(page, bytes) else b"")

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.issuer = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        self.settings = {"issuer": self.issuer, "audience": AUDIENCE}
        self.pages = {}
        self.describe()

    def describe(self, **changes):
        document = {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/keys"} | changes
        self.pages[self.DISCOVERY] = json.dumps(document).encode()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
