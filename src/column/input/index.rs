//! Finding a row's chunk without a search.

/// The chunk of every `1 << shift`th row. There are a few such rows for each chunk.
#[derive(Clone)]
pub(super) struct ChunkIndex {
    shift: u32,
    chunks: Vec<usize>,
}

impl ChunkIndex {
    /// `starts` has the first row of each chunk, none of which is empty, and then the number of rows.
    pub(super) fn new(starts: &[usize]) -> Self {
        let (count, rows) = (starts.len() - 1, starts[starts.len() - 1]);
        let (shift, mut chunks) = ((rows / count / 2).max(1).ilog2(), Vec::new());
        for (chunk, end) in starts[1..].iter().enumerate() {
            chunks.resize(end.div_ceil(1 << shift), chunk);
        }
        Self { shift, chunks }
    }

    /// The chunk that has `row`, and the row's place there.
    #[inline(always)]
    pub(super) fn find(&self, starts: &[usize], row: usize) -> (usize, usize) {
        let mut chunk = self.chunks[row >> self.shift];
        chunk += usize::from(starts[chunk + 1] <= row);
        // Only chunks that are far smaller than the mean get here.
        if starts[chunk + 1] <= row {
            chunk += starts[chunk + 1..].partition_point(|&start| start <= row);
        }
        (chunk, row - starts[chunk])
    }
}

#[test]
fn it_finds_what_a_search_does() {
    let rng = &mut fastrand::Rng::with_seed(0);
    for _ in 0..300 {
        let mut starts = vec![0];
        for _ in 0..rng.usize(1..20) {
            let most = [1, 4, 300][rng.usize(..3)];
            starts.push(starts[starts.len() - 1] + rng.usize(1..=most));
        }
        let index = ChunkIndex::new(&starts);
        for row in 0..starts[starts.len() - 1] {
            let chunk = starts.iter().rposition(|&start| start <= row).unwrap();
            assert_eq!(index.find(&starts, row), (chunk, row - starts[chunk]));
        }
    }
}
