"""Triton's language. Use it as `import tegula.triton.language as tl`."""

from tegula.triton.language import core as core
from tegula.triton.language import extra as extra
from tegula.triton.language import math as math
from tegula.triton.language import random as random
from tegula.triton.language import standard as standard
from tegula.triton.language import target_info as target_info
from tegula.triton.language.core import *
from tegula.triton.language.math import *
from tegula.triton.language.random import *
from tegula.triton.language.standard import *

libdevice = extra.libdevice
_experimental_make_tensor_descriptor = make_tensor_descriptor
