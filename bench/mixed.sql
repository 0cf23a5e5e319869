\set aid random(1, 100000 * :scale)
\set kind random(1, 10)
\set pause CASE WHEN random(1, 1000) = 1 THEN 0.2 ELSE 0 END
\if :kind = 1
UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :aid;
\else
SELECT abalance, stable_sleep(:pause) FROM pgbench_accounts WHERE aid = :aid;
\endif
