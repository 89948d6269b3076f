"""One of two processes: python -m tests.vbpca.half_of_the_rows PORT INDEX PATH."""

import functools
import sys

import jax
from jax._src.lib import _jax

from gaussjax import vbpca
from tests.vbpca.tables import low_rank, mask

port, index, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
# JAX has no public way to keep Gloo on the loopback interface.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

table = low_rank(1000, 12, 3).astype("float32")
mine = slice(500 * index, 500 * (index + 1))
by_row = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
x = jax.make_array_from_process_local_data(by_row, table[mine])
observed = jax.make_array_from_process_local_data(by_row, mask(table)[mine])
vbpca.fit(x, 5, observed=observed, checkpoint=path)
jax.distributed.shutdown()
