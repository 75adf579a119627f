//! Safe code may use one view from any threads and ops at once.

use crate::harness::*;

#[test]
fn racing_writers_readers_and_fetches_leave_only_bytes_that_were_written() {
    scenario(|site| {
        let ([owner, reader], whole) = (site.peers(), Tensor::empty(DType::U8, &[64, 4096]).unwrap().view());
        let len = whole.len_bytes() as usize;
        whole.copy_from(&vec![0x11; len]).unwrap();
        owner
            .publish(
                [("w", View::from_bytes(vec![0x22; len], DType::U8, whole.shape()).unwrap())],
                &version(0),
            )
            .unwrap();
        // Runs of each length that has a kernel of its own.
        let columns = [1, 2, 4, 8, 16, 300].map(|width| whole.blocks(&Vec::from_iter(0..width), 1).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..50).for_each(|_| drop(reader.fetch([("w", whole.clone())], &waiting()).unwrap()))
            });
            scope.spawn(|| {
                for view in columns.iter().cycle().take(3000) {
                    view.copy_from(&vec![0x44; view.len_bytes() as usize]).unwrap();
                }
            });
            for view in columns.iter().chain([&whole]).cycle().take(200) {
                assert!(view.to_vec().iter().all(|byte| [0x11, 0x22, 0x44].contains(byte)));
            }
        });
    });
}
