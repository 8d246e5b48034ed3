//! Learning and checking the lengths of lists, without reading a value.
//!
//! Dictionaries and list views can refer to the same lists any number of times. A survey visits each
//! once, so its time follows the size of the input.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::column::fault::{Outcome, Problem, relocate};
use crate::column::walk::{Place, Run};
use crate::layout::Axes;

pub(crate) struct Survey {
    /// A row's stored axes. The first list at each level fills in those that are unknown.
    dims: Axes<Option<usize>>,
    goal: Goal,
    /// The slots that have been visited: for each array's address and a first slot, the end.
    seen: BTreeMap<(usize, usize), usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    /// Stops as soon as every length is known.
    Learn,
    /// Checks every list. A null whose slot starts at this axis or a later one is a fault too.
    Check { refuses_nulls_from: usize },
}

/// Whether every length that data could tell is known. Axes under an empty list can never be.
pub(crate) fn is_complete(dims: &[Option<usize>]) -> bool {
    dims.iter().take_while(|&&dim| dim != Some(0)).all(Option::is_some)
}

impl Survey {
    pub(crate) fn new(dims: Axes<Option<usize>>, goal: Goal) -> Self {
        Self { dims, goal, seen: BTreeMap::new() }
    }

    pub(crate) fn into_dims(self) -> Axes<Option<usize>> {
        self.dims
    }

    pub(crate) fn visit(&mut self, place: Place<'_>, slots: Range<usize>) -> Outcome {
        let refuses_nulls = match self.goal {
            Goal::Learn if is_complete(&self.dims) => return Problem::Stop.at(0),
            Goal::Learn => false,
            Goal::Check { refuses_nulls_from } => place.axis() >= refuses_nulls_from,
        };
        let Some(level) = place.level() else {
            let null = refuses_nulls.then(|| place.leaf().first_null(slots)).flatten();
            return null.map_or(Ok(()), |slot| Problem::Null.at(slot));
        };
        let own = &mut self.dims[level.axes()];
        let first = own.contains(&None).then(|| slots.clone().find(|&slot| !level.is_null(slot)));
        match first {
            Some(None) => return Ok(()),
            Some(Some(first)) => {
                let found = level.shape(first)?;
                own.iter_mut().zip(found).for_each(|(known, found)| *known = known.or(Some(found)));
            }
            None => {}
        }
        let shape: Axes<usize> = own.iter().flatten().copied().collect();
        // Learning goes slot by slot, because the first slot usually tells every length.
        let step =
            if self.goal == Goal::Learn && !level.is_implicit() { 1 } else { slots.len().max(1) };
        let mut visit = |run| match run {
            Run::Null(_) if refuses_nulls => Problem::Null.at(0),
            Run::Null(_) => Ok(()),
            Run::Sparse(sparse) => sparse.for_each(|_, _| Ok(())),
            Run::Child(children) => self.visit_new(level.child, children),
            Run::Repeat { child, .. } => self.visit_new(level.child, child..child + 1),
        };
        let mut starts = (first.flatten().unwrap_or(slots.start)..slots.end).step_by(step);
        starts.try_for_each(|slot| level.runs(slot..slots.end.min(slot + step), &shape, &mut visit))
    }

    /// Visits the items of ragged rows, without checking the lengths of the rows themselves.
    pub(crate) fn visit_items(&mut self, place: Place<'_>, slots: Range<usize>) -> Outcome {
        place.for_each_list(slots, &mut |level, slots| {
            let step = if level.is_implicit() { slots.len().max(1) } else { 1 };
            slots.step_by(step).filter(|&slot| !level.is_null(slot)).try_for_each(|slot| {
                let items = level.span_of_all(slot..slot + step)?;
                let per_slot = (items.len() / step).max(1);
                let outcome = self.visit_new(level.child, items.clone());
                relocate(outcome, |item| slot + item.saturating_sub(items.start) / per_slot)
            })
        })
    }

    /// Visits the `slots` that have not been visited yet.
    pub(crate) fn visit_new(&mut self, place: Place<'_>, slots: Range<usize>) -> Outcome {
        if place.is_leaf() || slots.is_empty() {
            return self.visit(place, slots);
        }
        let array = std::ptr::from_ref(place.node()).addr();
        let (mut start, mut next) = (slots.start, slots.start);
        if let Some((&(_, before), &end)) = self.seen.range((array, 0)..=(array, start)).next_back()
            && end >= start
        {
            (start, next) = (before, end);
        }
        while next < slots.end {
            let later =
                self.seen.range((array, next)..=(array, slots.end)).find(|(key, _)| key.1 != start);
            let later = later.map(|(&(_, start), &end)| start..end);
            self.visit(place, next..later.as_ref().map_or(slots.end, |later| later.start))?;
            next = later.map_or(slots.end, |later| {
                self.seen.remove(&(array, later.start));
                later.end
            });
        }
        self.seen.insert((array, start), next);
        Ok(())
    }
}
