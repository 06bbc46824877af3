-- A queue or an exchange that `fanline topology declare --migrate` has begun to replace.
-- While it has a row here, nobody else declares it, binds it, or takes its absence for a loss.
CREATE TABLE fanline.replacements (
    kind       text NOT NULL CHECK (kind IN ('queue', 'exchange')),
    name       text NOT NULL,
    -- Other people's bindings, which RabbitMQ forgets when it is deleted.
    bindings   json NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (kind, name)
);
