//! Whatever is worked out once per table layout, found again by the layout's address.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::{Arc, Weak};

use crate::change::Table;

/// A `T` for each layout. It holds at most twice as many as were in use at its last sweep.
pub(crate) struct LayoutCache<T> {
    /// The weak reference keeps the address from being used again. A strong one would not tell when the layout is
    /// out of use, because other caches hold it too.
    entries: HashMap<usize, (Weak<Table>, T), BuildHasherDefault<AddressHasher>>,
    sweep_at: usize,
}

const FIRST_SWEEP: usize = 64;

impl<T> Default for LayoutCache<T> {
    fn default() -> Self {
        Self { entries: HashMap::default(), sweep_at: FIRST_SWEEP }
    }
}

impl<T> LayoutCache<T> {
    #[inline]
    pub fn get(&mut self, layout: &Arc<Table>, make: impl FnOnce(&Table) -> T) -> &mut T {
        if self.entries.len() >= self.sweep_at {
            self.entries.retain(|_, (layout, _)| layout.strong_count() > 0);
            self.sweep_at = FIRST_SWEEP.max(self.entries.len() * 2);
        }
        &mut self.entries.entry(Arc::as_ptr(layout).addr()).or_insert_with(|| (Arc::downgrade(layout), make(layout))).1
    }
}

/// Addresses come from the allocator and not from outside, so one multiplication mixes them well enough.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, address: usize) {
        self.0 = (self.0 ^ address as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(32);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{TableId, TableName};

    #[test]
    fn layouts_in_use_are_kept_and_the_rest_are_swept() {
        let layout = |id| Arc::new(Table::new(TableId(id), TableName::new("s", "t"), []));
        let (mut cache, mut rival) = (LayoutCache::default(), LayoutCache::default());
        let kept: Vec<_> = (0..1000).map(layout).collect();
        for layout in kept.iter().cloned().chain((1000..20_000).map(layout)) {
            assert_eq!(*cache.get(&layout, |table| table.id), layout.id);
            rival.get(&layout, |_| ());
            assert!(cache.entries.len() <= 2002);
        }
        for layout in &kept {
            assert_eq!(*cache.get(layout, |_| panic!("made twice")), layout.id);
        }
    }
}
