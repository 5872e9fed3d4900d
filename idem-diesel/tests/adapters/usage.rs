//! The application's own `conn.transaction(…)`, written as its author would write it.

macro_rules! usage {
    ($(#[$attribute:meta])* $module:ident, $blocking:ty, $asynchronous:ty) => {
        mod $module {
            use crate::rig::{Rig, Setting, request};
            use diesel::{connection::SimpleConnection, r2d2::ConnectionManager, sql_query};
            use diesel_async::pooled_connection::deadpool;
            use idem_core::{Begin, BoxError, Idempotency};
            use std::{thread, time::Duration};
            use tokio::runtime::Runtime;

            type Blocking = Rig<diesel::r2d2::Pool<ConnectionManager<$blocking>>>;

            /// The runtime only makes and removes the tables. `test` runs outside it.
            fn without_runtime(test: impl FnOnce(&Blocking, &dyn Fn(&str) -> usize)) {
                let runtime = Runtime::new().unwrap();
                let rig = runtime.block_on(Blocking::new(Setting::Journal("DELETE")));
                test(&rig, &|table| runtime.block_on(rig.count(table)));
                runtime.block_on(async { drop(rig) });
            }

            /// A negative number fails after its write.
            fn consume(
                rig: &Blocking,
                idem: &Idempotency<<Blocking as idem_testkit::Fixture>::Store>,
                key: usize,
                number: i32,
            ) -> Result<i32, BoxError> {
                use diesel::prelude::*;
                rig.pool(0).get()?.transaction(|conn| {
                    let claim = match idem.claim_in_blocking(conn, &request(key))? {
                        Begin::Replay(first) => return Ok(first),
                        Begin::Fresh(claim) => claim,
                    };
                    let insert = format!("INSERT INTO {} VALUES ('{key}', {number})", rig.effects);
                    sql_query(insert).execute(conn)?;
                    u32::try_from(number)?;
                    Ok(idem.complete_in_blocking(conn, claim, number)?)
                })
            }

            #[test]
            $(#[$attribute])*
            fn a_blocking_transaction_runs_once_with_no_runtime() {
                without_runtime(|rig, count| {
                    let idem = &Idempotency::new(rig.stores[0].clone());
                    assert!(consume(rig, idem, 0, -1).is_err());
                    assert_eq!([count(&rig.keys), count(&rig.effects)], [0, 0]);

                    let retrying = |number| loop {
                        match consume(rig, idem, 0, number).map_err(|it| it.downcast()) {
                            Ok(first) => break first,
                            Err(Ok(error)) if idem_core::Error::is_retryable(&error) => {}
                            Err(error) => panic!("{error:?}"),
                        }
                    };
                    let answers = thread::scope(|scope| {
                        [1, 2, 3].map(|n| scope.spawn(move || retrying(n))).map(|it| it.join().unwrap())
                    });
                    assert_eq!(answers, [answers[0]; 3]);
                    assert_eq!(count(&rig.effects), 1);
                });
            }

            #[test]
            $(#[$attribute])*
            fn processes_migrate_together_with_no_runtime_or_inside_one() {
                without_runtime(|rig, count| {
                    let drop_table = format!("DROP TABLE {}", rig.keys);
                    rig.pool(0).get().unwrap().batch_execute(&drop_table).unwrap();
                    thread::scope(|scope| {
                        for store in &rig.stores {
                            scope.spawn(|| store.migrate_blocking().unwrap());
                        }
                    });
                    consume(rig, &Idempotency::new(rig.stores[0].clone()), 0, 1).unwrap();

                    let again = async { rig.stores[1].migrate_blocking() };
                    Runtime::new().unwrap().block_on(again).unwrap();
                    assert_eq!(count(&rig.keys), 1);
                });
            }

            #[test]
            $(#[$attribute])*
            fn the_inline_purge_keeps_storage_level() {
                without_runtime(|rig, count| {
                    let idem = Idempotency::new(rig.stores[0].clone());
                    let idem = idem.configure(|it| it.retention(Duration::from_millis(1))).unwrap();
                    for key in 0..200 {
                        // The records before this one expire, however fast the machine is.
                        thread::sleep(Duration::from_millis(1));
                        consume(rig, &idem, key, 1).unwrap();
                        assert!(key % 16 != 15 || count(&rig.keys) < 80, "after {key} keys");
                    }
                    assert_eq!(count(&rig.effects), 200);
                });
            }

            #[tokio::test(flavor = "multi_thread")]
            $(#[$attribute])*
            async fn async_transactions_run_once_in_a_spawned_task() {
                use diesel_async::{AsyncConnection, RunQueryDsl};
                let rig = Rig::<deadpool::Pool<$asynchronous>>::new(Setting::None).await;
                let idem = Idempotency::new(rig.stores[0].clone()).without_sweeper();
                let ordering = async move {
                    let insert = |n| sql_query(format!("INSERT INTO {} VALUES ('', {n})", rig.effects));
                    let mut answers = Vec::new();
                    for number in [-1, 1, 2] {
                        let mut conn = rig.pool(0).get().await?;
                        let joined = conn.transaction(async |conn| -> Result<i32, BoxError> {
                            let claim = match idem.claim_in(conn, &request("joined")).await? {
                                Begin::Replay(first) => return Ok(first),
                                Begin::Fresh(claim) => claim,
                            };
                            insert(number).execute(conn).await?;
                            u32::try_from(number)?;
                            Ok(idem.complete_in(conn, claim, number).await?)
                        });
                        answers.push(joined.await.ok());
                    }
                    for number in [3, 4] {
                        answers.push(Some(match idem.begin(&request("owned")).await? {
                            Begin::Replay(first) => first,
                            Begin::Fresh(mut tx) => {
                                tx.transaction(async |conn| insert(number).execute(conn).await).await?;
                                insert(-number).execute(&mut tx).await?;
                                tx.commit(number).await?
                            }
                        }));
                    }
                    Ok::<_, BoxError>((answers, rig.count(&rig.effects).await))
                };
                let (answers, effects) = tokio::spawn(ordering).await.unwrap().unwrap();
                assert_eq!(answers, [None, Some(1), Some(1), Some(3), Some(3)]);
                assert_eq!(effects, 3);
            }
        }
    };
}

usage! {
    #[ignore = "needs IDEM_MYSQL_URL"]
    mysql, diesel::MysqlConnection, diesel_async::AsyncMysqlConnection
}
usage! {
    #[ignore = "needs IDEM_POSTGRES_URL"]
    postgres, diesel::PgConnection, diesel_async::AsyncPgConnection
}
usage!(sqlite, diesel::SqliteConnection, crate::application::AsyncSqlite);
