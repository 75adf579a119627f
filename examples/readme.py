import numpy as np

import tensorwire as tw

with tw.Node() as node, tw.connect(node.address) as trainer, tw.connect(node.address) as server:
    weights = np.arange(32, dtype=np.float32).reshape(4, 8)
    trainer.publish({"w": weights})  # by reference: nothing is copied yet

    right_half = np.empty((4, 4), np.float32)  # the reader may be any process, on any machine
    receipt = server.fetch({"w": tw.shard(right_half, origin=(0, 4), of=(4, 8))})
    print(right_half[0], receipt.bytes, receipt.transports)  # [4. 5. 6. 7.] 64 ['shm']
