BEGIN TRANSACTION;
CREATE TABLE spent (
    period TEXT, account TEXT, tokens INTEGER, cached_tokens INTEGER, PRIMARY KEY (period, account)
) WITHOUT ROWID;
INSERT INTO "spent" VALUES('2026-12','team',438,240);
INSERT INTO "spent" VALUES('2026-12','team	ci',72,48);
INSERT INTO "spent" VALUES('2026-12-30','team',438,240);
INSERT INTO "spent" VALUES('2026-12-30','team	ci',72,48);
CREATE TABLE usage (
    day TEXT, tenant TEXT, member TEXT, model TEXT,
    requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    PRIMARY KEY (day, tenant, member, model)
) WITHOUT ROWID;
INSERT INTO "usage" VALUES('2026-12-30','team','','simulated',2,224,96,20);
INSERT INTO "usage" VALUES('2026-12-30','team','Zoë','simulated',1,112,96,10);
INSERT INTO "usage" VALUES('2026-12-30','team','ci','simulated',1,62,48,10);
COMMIT;
PRAGMA user_version = 1;
