-- Functions whose arguments changed. The current ones, in `fanline/store`, follow this file.
DROP FUNCTION IF EXISTS
    fanline.add_to_inbox(text, text),
    fanline.open_batch(text, text, text),
    fanline.claim_outbox(timestamptz, timestamptz, integer, integer),
    fanline.mend_job_runs(),
    fanline.queue_job_step(text, timestamptz);
