"""Compare the BI-V100's tile policies with those of a reference: `python .ci/policies.py smem_policies.py`."""

import runpy
import sys

from tegula.tuning import select_policy
from tegula.tuning.policies import RULES, usual_sizes

reference = runpy.run_path(sys.argv[1])
cases = [(name.removesuffix("_each"), sizes) for name in RULES for sizes in usual_sizes(name)]
assert (len(RULES), len(cases)) == (26, 191)
for name, sizes in cases:
    policy = select_policy(name, "bi-v100", **sizes)
    assert (policy.threads, policy.items, policy.shared_bytes) == reference[f"{name}_policy"](**sizes), (name, sizes)
print(f"{len(cases)} policies agree")
