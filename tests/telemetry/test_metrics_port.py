import socket

import httpx
import pytest

from tests.support.servers import Gateway, free_port, wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("host", ["[::]", "::1"])
def test_it_listens_on_an_ipv6_host_however_that_is_written(triton, tmp_path, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    port = free_port()
    gateway = Gateway(tmp_path, triton, host=host, metrics={"port": port})
    gateway.http.base_url = f"http://[::1]:{gateway.port}"
    with gateway:
        wait_for(lambda: "gateway_ready 1.0" in httpx.get(f"http://[::1]:{port}/metrics").text)
