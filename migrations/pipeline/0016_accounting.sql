-- Accounting by event, which the relays do.

-- The job that audited is gone. A worker ignores a queued tick of it, as it is not subscribed.
DELETE FROM fanline.outbox
WHERE vip AND target = 'housekeeping' AND event_type = 'fanline.job.housekeeping.audit';
DELETE FROM fanline.subscriptions
WHERE consumer = 'housekeeping' AND event_type = 'fanline.job.housekeeping.audit';
DELETE FROM fanline.dead_letters
WHERE consumer = 'housekeeping' AND event_type = 'fanline.job.housekeeping.audit';
DELETE FROM fanline.job_runs WHERE consumer = 'housekeeping' AND job = 'housekeeping.audit';
DELETE FROM fanline.jobs WHERE consumer = 'housekeeping' AND name = 'housekeeping.audit';

-- By this time the message was in its lanes. It is null in rows from before this migration: the
-- default comes second, so that the table is not rewritten.
ALTER TABLE fanline.event_log ADD confirmed_at timestamptz;
ALTER TABLE fanline.event_log ALTER confirmed_at SET DEFAULT clock_timestamp();
