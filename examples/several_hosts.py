"""One fit over several hosts, each of which holds only its own rows. Run it once on each:

python several_hosts.py COORDINATOR:PORT PROCESSES THIS_PROCESS own_rows.npy
"""

import sys

import jax
import numpy as np

import jaxgmm

address, processes, rank, path = sys.argv[1:]
# Without the bind address, the coordinator would listen on every interface.
jax.distributed.initialize(
    address,
    int(processes),
    int(rank),
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
result = jaxgmm.fit(np.load(path, mmap_mode="r"), 3, mesh=mesh)
print("log-likelihood", result.log_likelihood)  # every process gets the same result
