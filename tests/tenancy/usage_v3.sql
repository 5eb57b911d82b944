-- Usage in format 3 of state_dir. Every later release must open it, so it is never edited.
CREATE TABLE usage (
    day TEXT, tenant TEXT, member TEXT, model TEXT, key TEXT,
    requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    estimated_requests INTEGER,
    PRIMARY KEY (day, tenant, member, model, key)
) WITHOUT ROWID;
CREATE TABLE spent (
    period TEXT, account TEXT, tokens INTEGER, cached_tokens INTEGER, PRIMARY KEY (period, account)
) WITHOUT ROWID;
CREATE TABLE deployment (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
INSERT INTO usage VALUES
    ('2026-03-01', 'team', '', 'm', '', 2, 30, 10, 20, 0),
    ('2026-03-01', 'team', 'ann', 'm', 'chat', 1, 90, 0, 5, 1);
INSERT INTO spent VALUES
    ('2026-03-01', 'team', 145, 10),
    ('2026-03-01', 'team' || char(9), 50, 10),
    ('2026-03-01', 'team' || char(9) || 'ann', 95, 0);
PRAGMA user_version = 3;
