//! Whether the threads of a warp reach adjacent bytes of global memory together.

use std::collections::BTreeMap;
use std::sync::Mutex;

type Turn = (u32, u32, u32, bool);

pub struct Warps {
    /// For this block: how often each thread has passed each instruction, and the ranges of each such turn of a warp.
    turns: BTreeMap<(u32, u32), u32>,
    ranges: BTreeMap<Turn, Vec<(u64, u64)>>,
    /// The loads and the stores of a warp that had gaps.
    pub scattered: [u64; 2],
}

pub static WARPS: Mutex<Warps> =
    Mutex::new(Warps { turns: BTreeMap::new(), ranges: BTreeMap::new(), scattered: [0; 2] });

pub extern "C" fn watch(thread: u32, site: u32, address: u64, size: u32, is_store: bool) {
    let Warps { turns, ranges, scattered } = &mut *WARPS.lock().unwrap();
    if size > 0 {
        let turn = turns.entry((thread, site)).or_default();
        *turn += 1;
        ranges
            .entry((thread / 32, site, *turn, is_store))
            .or_default()
            .push((address, address + u64::from(size)));
        return;
    }
    turns.clear();
    for ((.., is_store), mut own) in std::mem::take(ranges) {
        own.sort_unstable();
        scattered[usize::from(is_store)] += u64::from(own.windows(2).any(|it| it[0].1 < it[1].0));
    }
}
