"""Checks the files named in the settings, so that a bad one is reported before workers start."""

import os
import ssl
from pathlib import Path

from gateway.capture.folder import check_folder
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.health.supplied import supplied_probes
from gateway.store.redis import check_redis_url
from gateway.tenants.keys_file import check_keys_files
from gateway.tenants.oidc_checks import check_oidc, check_oidc_extra
from gateway.text.assets import check_text_extra, check_text_settings


def check_extras(settings: Settings) -> None:
    """Raises if a setting needs a package that is not installed."""
    for name, url in (("store", settings.store), ("rate_limit_store", settings.rate_limit_store)):
        if isinstance(url, str):
            check_redis_url(name, url)
    check_text_extra(settings)
    check_oidc_extra(settings)


def check_files(settings: Settings, in_use: Settings | None = None) -> list[str]:
    """Returns warnings. `in_use` is for a reload: the settings that these would replace."""
    warnings = check_keys_files(settings, in_use)
    check_extras(settings)
    warnings += check_oidc(settings, in_use)
    warnings += check_text_settings(settings, in_use)
    supplied_probes(settings)
    if isinstance(store := settings.store, Path) and os.path.isfile(store):
        raise SetupError(f"bad setting store: {store} is a file; name a folder")
    if (folder := settings.capture.dir) and not (in_use and in_use.capture.dir == folder):
        check_folder(folder)
    for name, tls in (("tls", settings.tls), ("triton_tls", settings.triton_tls)):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if tls.cert_file:
                context.load_cert_chain(tls.cert_file, tls.key_file, password="")
            if ca_file := getattr(tls, "ca_file", None):
                context.load_verify_locations(ca_file)
        except OSError as error:
            raise SetupError(
                f"{name}: cannot load the files it names ({error.strerror}); "
                "they must be PEM, and the key must have no password"
            ) from None
    return warnings
