import ssl

import trustme


def tls_contexts():
    """For a server whose name is "t", and for its client."""
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("t").configure_cert(server)
    authority.configure_trust(client)
    return server, client
