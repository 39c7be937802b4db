"""Verifies a token. No I/O. It needs the extra `oidc`, and no message here shows a token."""

from typing import Any

import jwt

from gateway.config.auth import Oidc
from gateway.errors import Unauthorized, quoted
from gateway.tenants.jwks import ASYMMETRIC, public_key
from gateway.tenants.refusals import UnknownSigner
from gateway.tenants.signing_keys import SigningKey

MAX_TOKEN_BYTES = 15_000  # it must fit in gRPC's metadata too
_CLOCK_SKEW = 30  # seconds by which the provider's clock may be ahead
_MAX_TRIES = 8  # keys, for a token that names none
_MALFORMED = "the token is not a well-formed JWT; send it whole, as Authorization: Bearer TOKEN"


class Verifier:
    def __init__(self, oidc: Oidc, keys: tuple[SigningKey, ...]) -> None:
        self._oidc = oidc
        self._keys = [(key, public_key(key)) for key in keys]

    def claims_of(self, token: bytes) -> dict[str, Any]:
        """Checks all but the expiry. `exp` is a number, which the caller checks at each use."""
        if len(token) > MAX_TOKEN_BYTES:
            raise Unauthorized(
                f"the token is longer than {MAX_TOKEN_BYTES} bytes; get one with fewer claims"
            )
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
            self._refuse_foreign(unverified["header"], unverified["payload"])
            claims = jwt.decode(
                token,
                self._signer(token, unverified["header"], unverified["signature"]),
                [unverified["header"]["alg"]],
                {"verify_exp": False, "verify_sub": False, "verify_jti": False},
                issuer=self._oidc.issuer,
                audience=self._oidc.audience,
                leeway=_CLOCK_SKEW,
            )
        except (jwt.InvalidAudienceError, jwt.MissingRequiredClaimError):
            raise Unauthorized(
                "the token is not meant for this gateway; get one whose aud is "
                f"{quoted(self._oidc.audience)} (auth.oidc.audience)"
            ) from None
        except jwt.ImmatureSignatureError:
            raise Unauthorized(
                "the token is not valid yet; wait, or check the clocks of the provider and the "
                "gateway"
            ) from None
        except jwt.PyJWTError:
            raise Unauthorized(_MALFORMED) from None
        if type(claims.get("exp")) not in (int, float) or not 0 <= claims["exp"] < 2**63:
            raise Unauthorized("the token has no time in exp; get one that expires")
        return claims

    def _refuse_foreign(self, header: dict[str, Any], claims: dict[str, Any]) -> None:
        """Before the signature, so that such a token causes no fetch."""
        if header.get("alg") not in ASYMMETRIC:
            raise Unauthorized(
                "the token is not signed with an asymmetric algorithm; get one signed with "
                f"{', '.join(ASYMMETRIC[:-1])} or {ASYMMETRIC[-1]}"
            )
        if claims.get("iss") != self._oidc.issuer:
            raise Unauthorized(
                "the token is from another issuer; get one whose iss is "
                f"{quoted(self._oidc.issuer, 200)} (auth.oidc.issuer)"
            )

    def _signer(self, token: bytes, header: dict[str, Any], signature: bytes) -> Any:
        """Only the provider's own keys count, and never one that the header holds or points to."""
        name, key_id = header["alg"], header.get("kid")
        named = [each for each in self._keys if key_id is None or each[0].id in (key_id, None)]
        fitting = [public for key, public in named if name in key.algorithms]
        algorithm, signed = jwt.get_algorithm_by_name(name), token.rpartition(b".")[0]
        for public in fitting[:_MAX_TRIES]:
            if algorithm.verify(signed, public, signature):
                return public
        raise UnknownSigner(has_its_key=bool(named))
