import socket

from gateway.frontends.grpc.brake import NARROW, Brake
from gateway.frontends.grpc.connections import Connection, Connections
from gateway.frontends.grpc.uploads import Upload, to_refuse

MB, NOW = 10**6, 100


def connection(arriving, grew_at=NOW):
    return Connection(("", 0), arriving=arriving, grew_at=grew_at)


def calls(on, count, tenant="a", **more):
    return [Upload(None, on, tenant, **more) for _ in range(count)]


def test_the_oldest_uploads_go_on_and_quiet_connections_lose_nothing():
    idle = calls(connection(0), 50) + calls(connection(MB // 10), 50)
    flood = [each for _ in range(48) for each in calls(connection(3 * MB), 1)]
    assert to_refuse(idle + flood, NOW) == flood[4:]


def test_on_one_connection_other_tenants_and_streams_of_small_messages_are_spared():
    proxy = connection(150 * MB)
    flood = calls(proxy, 48)
    others = calls(proxy, 20, "b") + calls(proxy, 100, last_was_small=True)
    assert to_refuse(flood + others, NOW) == flood[4:]


def test_streams_of_small_messages_are_refused_when_nobody_else_is_left():
    flood = calls(connection(150 * MB), 48, last_was_small=True)
    assert to_refuse(flood, NOW) == flood[4:]


def test_stalled_uploads_go_first_and_a_lone_one_stays():
    stalled, moving = calls(connection(100 * MB, NOW - 1), 2), calls(connection(50 * MB), 1)
    assert to_refuse(stalled + moving, NOW) == stalled
    assert to_refuse(moving, NOW) == []


def test_a_connection_is_counted_narrowed_closed_and_forgotten():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0] as accepted,
    ):

        def window():
            return accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP)

        connections = Connections(listener.getsockname()[1])
        ours = connections.get(f"ipv4:127.0.0.1:{client.getsockname()[1]}")
        client.sendall(bytes(5000))
        accepted.recv(5000, socket.MSG_WAITALL)
        assert connections.count() == [ours] and ours.arriving == 5000

        brake, before = Brake(connections, lambda: False), window()
        brake.apply(NARROW)
        assert window() < 5000 < before
        brake.apply(None)
        assert window() == before

        connections.close(ours)
        assert client.recv(1) == b""
    assert connections.count() == []
