"""The certificates for a vLLM that speaks TLS."""

import ssl
from typing import Any, NoReturn, Self

from pydantic import PrivateAttr, ValidationInfo, model_validator

from kvgate.settings.values import ExistingFile, Section


class Tls(Section):
    """For an `https://` upstream. The files are PEM, and are read again when they change."""

    ca_file: ExistingFile | None = None
    """The authority that signed vLLM's certificate, or that certificate if it signed itself.
    The system's authorities, if not set."""

    cert_file: ExistingFile | None = None
    """The certificate to show a vLLM that was started with `--ssl-cert-reqs 2`."""

    key_file: ExistingFile | None = None
    """Its private key, unless that is in `cert_file`."""

    _context: ssl.SSLContext = PrivateAttr()

    @property
    def context(self) -> ssl.SSLContext:
        return self._context

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker, which reads the files itself, since a context cannot be pickled."""
        return type(self).model_validate, (self.model_dump(),)

    @model_validator(mode="after")
    def _load(self, info: ValidationInfo) -> Self:
        files = list(filter(None, (self.ca_file, self.cert_file, self.key_file)))
        (info.context or {}).get("secret_files", set()).update(files)
        if self.key_file and not self.cert_file:
            raise ValueError("has a key_file, which needs a cert_file")
        if set(map(str, files)) & ((info.context or {}).get("absent") or set()):
            return self
        try:
            self._context = ssl.create_default_context(cafile=self.ca_file)
        except OSError:
            raise ValueError("has a ca_file that holds no PEM certificate") from None
        try:
            if self.cert_file:
                self._context.load_cert_chain(self.cert_file, self.key_file, _refuse_password)
        except OSError:
            raise ValueError("needs a PEM certificate in cert_file, and its own key") from None
        return self


def _refuse_password() -> NoReturn:
    """OpenSSL would otherwise wait for one to be typed."""
    raise ValueError("has a key that needs a password; give one that does not")
