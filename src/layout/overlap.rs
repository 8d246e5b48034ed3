//! Whether layouts address the same byte.
//!
//! Two layouts meet if a linear equation in their indices has a solution within the shapes. That
//! is hard in general, so the search gives up past a fixed effort, but the layouts that slicing
//! makes are settled in a few steps.

use super::{Axes, Layout};
use crate::error::{Error, Result};

/// The steps that one comparison may take.
const EFFORT: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Overlap {
    Disjoint,
    Overlapping,
    Unknown,
}

/// A layout, and the size of its elements in bytes.
pub(crate) type SizedLayout<'a> = (&'a Layout, usize);

/// Checks that no byte is addressed twice, within a region or between two. Errors call a region
/// by the `name` of its position.
pub(crate) fn check_disjoint(
    regions: &[SizedLayout<'_>],
    name: impl Fn(usize) -> usize,
) -> Result<()> {
    let check = |verdict, a: usize, b: usize| match verdict {
        Overlap::Disjoint => Ok(()),
        Overlap::Overlapping => Err(Error::Overlap { first: name(a), second: name(b) }),
        Overlap::Unknown => {
            Err(Error::OverlapUnknown { first: name(a), second: name(b), effort: EFFORT })
        }
    };
    for (index, (layout, _)) in
        regions.iter().enumerate().filter(|(_, (layout, _))| !layout.is_empty())
    {
        check(within(layout), index, index)?;
    }
    for_each_meeting(regions, |a, b| check(between(regions[a], regions[b]), a, b))
}

/// Checks that no region lies between another's lowest and highest byte.
pub(crate) fn check_spans_disjoint(
    regions: &[SizedLayout<'_>],
    name: impl Fn(usize) -> usize,
) -> Result<()> {
    for_each_meeting(regions, |a, b| Err(Error::Interleaved { first: name(a), second: name(b) }))
}

/// Visits the pairs of regions whose spans meet, the earlier position first. Sorting makes that
/// n log n where few do.
fn for_each_meeting(
    regions: &[SizedLayout<'_>],
    visit: impl Fn(usize, usize) -> Result<()>,
) -> Result<()> {
    let mut spans = Axes::with_capacity(regions.len());
    for (index, &(layout, size)) in
        regions.iter().enumerate().filter(|(_, (layout, _))| !layout.is_empty())
    {
        spans.push((layout.byte_span(size)?, index));
    }
    spans.sort_unstable_by_key(|(span, _)| span.start);
    for (position, (span, a)) in spans.iter().enumerate() {
        for (_, b) in spans[position + 1..].iter().take_while(|(other, _)| other.start < span.end) {
            visit(*a.min(b), *a.max(b))?;
        }
    }
    Ok(())
}

impl Layout {
    /// Whether each axis steps over all that the smaller ones reach, which rules out overlap.
    pub(crate) fn is_nested(&self) -> bool {
        let mut axes = terms(self, 1).collect::<Axes<_>>();
        axes.sort_unstable_by_key(|term| term.step);
        (0..axes.len()).all(|axis| axes[axis].step > reach(&axes[..axis]))
    }
}

/// `step * x`, for any `x` in `0..=most`.
#[derive(Clone, Copy)]
struct Term {
    step: i128,
    most: i128,
}

/// A layout's positions, counted from its lowest, are the sums of these.
fn terms(layout: &Layout, size: usize) -> impl Iterator<Item = Term> {
    let term = move |(extent, stride): (usize, isize)| Term {
        step: stride.unsigned_abs() as i128 * size as i128,
        most: extent as i128 - 1,
    };
    layout.axes().filter(|&(extent, _)| extent > 1).map(term)
}

fn reach(terms: &[Term]) -> i128 {
    terms.iter().map(|term| term.step * term.most).sum()
}

/// Two indices meet if their difference, whose first non-zero entry can be taken as positive,
/// moves nowhere.
fn within(layout: &Layout) -> Overlap {
    if layout.is_nested() {
        return Overlap::Disjoint;
    }
    let axes: Axes<Term> = terms(layout, 1).collect();
    let mut effort = EFFORT;
    for (first, axis) in axes.iter().enumerate() {
        // Shifted to start at 0: this axis' difference from 1, and the later ones' from -most.
        let later = &axes[first + 1..];
        let target = reach(later) - axis.step;
        let shifted = later.iter().map(|term| Term { most: 2 * term.most, ..*term });
        match solve(
            shifted.chain([Term { most: axis.most - 1, ..*axis }]),
            target,
            target,
            &mut effort,
        ) {
            Overlap::Disjoint => {}
            verdict => return verdict,
        }
    }
    Overlap::Disjoint
}

/// Counting `a` up from its lowest element and `b` down from its highest, the two steps together
/// have to cover the distance between those, give or take the elements' sizes.
fn between((a, a_size): SizedLayout<'_>, (b, b_size): SizedLayout<'_>) -> Overlap {
    let distance = ((b.span().end - 1) * b_size) as i128 - (a.span().start * a_size) as i128;
    let (low, high) = (distance - (a_size as i128 - 1), distance + (b_size as i128 - 1));
    solve(terms(a, a_size).chain(terms(b, b_size)), low, high, &mut { EFFORT })
}

/// Whether some sum of the terms lies in `low..=high`.
fn solve(terms: impl Iterator<Item = Term>, low: i128, high: i128, effort: &mut usize) -> Overlap {
    let mut sorted: Axes<Term> = terms.filter(|term| term.step > 0 && term.most > 0).collect();
    sorted.sort_unstable_by_key(|term| term.step);
    // A term whose step the one before can count up to only extends that one.
    let mut merged = Axes::<Term>::new();
    for term in sorted {
        match merged.last_mut() {
            Some(last) if term.step % last.step == 0 && term.step / last.step <= last.most + 1 => {
                last.most += term.step / last.step * term.most;
            }
            _ => merged.push(term),
        }
    }
    search(&merged, low, high, effort)
}

/// Tries each value of the largest term that leaves the others a sum they might reach.
fn search(terms: &[Term], low: i128, high: i128, effort: &mut usize) -> Overlap {
    let divisor = terms.iter().fold(0, |divisor, term| gcd(divisor, term.step)).max(1);
    let (low, high) = (ceil_div(low.max(0), divisor) * divisor, high.min(reach(terms)));
    if low > high {
        return Overlap::Disjoint;
    }
    let [rest @ .., largest] = terms else {
        return Overlap::Overlapping;
    };
    let first = ceil_div((low - reach(rest)).max(0), largest.step);
    let last = (high / largest.step).min(largest.most);
    for x in first..=last {
        let Some(left) = effort.checked_sub(1) else {
            return Overlap::Unknown;
        };
        *effort = left;
        match search(rest, low - x * largest.step, high - x * largest.step, effort) {
            Overlap::Disjoint => {}
            verdict => return verdict,
        }
    }
    Overlap::Disjoint
}

fn ceil_div(value: i128, by: i128) -> i128 {
    (value + by - 1) / by
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { gcd(b, a % b) }
}
