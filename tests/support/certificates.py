"""TLS certificates for nodes and clients on the loopback address."""

import ssl

import trustme

from tests.support.cluster import HOST


class CertificateFiles:
    """A new certificate authority and a certificate that it issued, as PEM files in `directory`."""

    def __init__(self, directory, not_after=None):
        authority = trustme.CA()
        certificate = authority.issue_cert(HOST, not_after=not_after)
        self.ca_path = str(directory / "ca.pem")
        self.cert_path = str(directory / "cert.pem")
        self.key_path = str(directory / "key.pem")
        authority.cert_pem.write_to_path(self.ca_path)
        certificate.cert_chain_pems[0].write_to_path(self.cert_path)
        certificate.private_key_pem.write_to_path(self.key_path)

    def build_options(self):
        """Return the flags that pass these files to a `tidelog` command."""
        return ["--tls-ca", self.ca_path, "--tls-cert", self.cert_path, "--tls-key", self.key_path]

    def create_client_context(self, with_certificate=False):
        """Return a context that trusts the authority, and optionally presents the certificate."""
        context = ssl.create_default_context(cafile=self.ca_path)
        if with_certificate:
            context.load_cert_chain(self.cert_path, self.key_path)
        return context
