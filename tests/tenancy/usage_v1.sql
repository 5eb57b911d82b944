-- Usage in format 1 of state_dir. Every later release must open it, so it is never edited.
CREATE TABLE usage (
    day TEXT, tenant TEXT, member TEXT, model TEXT,
    requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    PRIMARY KEY (day, tenant, member, model)
) WITHOUT ROWID;
CREATE TABLE spent (
    period TEXT, account TEXT, tokens INTEGER, cached_tokens INTEGER, PRIMARY KEY (period, account)
) WITHOUT ROWID;
INSERT INTO usage VALUES
    ('2026-03-09', 'team', '', 'm', 2, 300, 100, 20),
    ('2026-03-09', 'team', 'ci', 'm', 1, 50, 0, 5);
INSERT INTO spent VALUES
    ('2026-03-09', 'team', 375, 100),
    ('2026-03', 'team', 375, 100),
    ('2026-03-09', 'team' || char(9) || 'ci', 55, 0),
    ('2026-03', 'team' || char(9) || 'ci', 55, 0);
PRAGMA user_version = 1;
