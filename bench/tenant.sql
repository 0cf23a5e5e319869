-- Each client sets its search_path once. Reading another tenant's row divides by zero, which fails the run.
\set tenant :client_id % :tenants
\if :begun = 0
SELECT set_config('search_path', 't' || :tenant, false);
\set begun 1
\endif
\set id random(1, 1000)
SELECT 1 / (tenant = :tenant)::int FROM item WHERE id = :id;
