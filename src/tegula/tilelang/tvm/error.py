"""TVM's exceptions, as the ones that Tegula raises in their place."""

from tegula.errors import TegulaError

TVMError = InternalError = TegulaError
