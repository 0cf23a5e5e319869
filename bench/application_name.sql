-- Each client names itself once, since pgbench gives all of its clients the same name at login.
\if :begun = 0
SELECT set_config('application_name', 'client ' || :client_id, false);
\set begun 1
\endif
\set aid random(1, 100000 * :scale)
SELECT abalance FROM pgbench_accounts WHERE aid = :aid;
