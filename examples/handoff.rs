//! Hands blocks of a paged KV cache from a prefill peer to a decode peer.
//!
//! Run it with `cargo run --example handoff`. The node and both peers share a process here to keep
//! it short; in separate processes they would make the same calls.

use std::time::Duration;

use tensorwire::{
    DType, FetchOptions, Node, NodeOptions, OfferOptions, Peer, PeerOptions, Result, Tensor, View,
};

const LAYERS: usize = 4;
/// Blocks, tokens in a block, and values for each token.
const LAYER_SHAPE: [u64; 3] = [16, 32, 256];
/// The axis of the blocks, once the layers are stacked in front of it.
const BLOCK_AXIS: usize = 1;

/// One view over all layers. Readers on this machine map a `Tensor`, which is the fastest path.
fn allocate_cache(peer: &Peer) -> Result<View> {
    let layers: Vec<View> =
        (0..LAYERS).map(|_| Ok(Tensor::empty(DType::F16, &LAYER_SHAPE)?.view())).collect::<Result<_>>()?;
    peer.register(&layers)
}

fn main() -> Result<()> {
    let node = Node::start(&NodeOptions::default())?;
    let options = PeerOptions::default().address(node.address());
    let (prefill, decode) = (Peer::connect(&options)?, Peer::connect(&options)?);

    // Prefill fills three blocks and offers them by name. Nothing is copied yet.
    let computed = allocate_cache(&prefill)?.blocks(&[4, 9, 2], BLOCK_AXIS)?;
    let bytes: Vec<u8> = (0..computed.len_bytes()).map(|i| (i % 251) as u8).collect();
    computed.copy_from(&bytes)?;
    let ttl = Duration::from_secs(60);
    let handoff = prefill.send([("request/7", computed)], ttl, &OfferOptions::default())?;

    // Decode reads them straight into blocks of its own choosing.
    let reserved = allocate_cache(&decode)?.blocks(&[0, 13, 5], BLOCK_AXIS)?;
    let receipt = decode.fetch([("request/7", reserved.clone())], &FetchOptions::default())?;
    assert!(reserved.to_vec() == bytes);

    // Once the send has ended, prefill may reuse its blocks.
    handoff.result()?;
    println!("moved {} bytes over {}", receipt.bytes, receipt.transports[0]);
    Ok(())
}
