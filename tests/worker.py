"""One of two processes in `test_streaming.test_two_processes`."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxsingreg as jsr

if __name__ == "__main__":
    address, index, folder = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2]), Path(sys.argv[3])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((4,), ("rows",))
    sharding, data = NamedSharding(mesh, PartitionSpec("rows")), np.load(folder / "rows.npz")
    x, y = (
        jax.make_array_from_process_local_data(sharding, np.split(data[name], 2)[index])
        for name in "xy"
    )
    fit = jax.device_get(jsr.fit(x, y, intercept=True, mesh=mesh))
    draws = jsr.monte_carlo(jax.random.normal, jax.random.key(0), 10, mesh=mesh)
    np.save(folder / f"{index}.npy", np.array([fit, draws], object))
