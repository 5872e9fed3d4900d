//! The memory store keeps the contract.

use idem_core::MemoryStore;

idem_testkit::store_suite!(memory, async {
    let store = MemoryStore::new();
    (store.clone(), store)
});
