-- The tenant is set for one transaction, as applications do for row-level security.
\set tenant random(1, 1000)
\set aid random(1, 100000 * :scale)
BEGIN;
SELECT set_config('app.tenant', :tenant, true);
SELECT abalance FROM pgbench_accounts WHERE aid = :aid;
COMMIT;
