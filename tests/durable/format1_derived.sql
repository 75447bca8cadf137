PRAGMA application_id = 1383363193;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE rows (space TEXT NOT NULL, key TEXT NOT NULL, due REAL, expires REAL, value TEXT NOT NULL, PRIMARY KEY (space, key)) WITHOUT ROWID;
INSERT INTO "rows" VALUES('pending/default','066517289880009cdf809466',1800000000.0,NULL,'{"created":1800000000.0,"replays":0,"doubt":false,"function":"tests.durable.test_format:checkout","arguments":{"order":"A-17"},"omitted":[],"key":"88decae7-6031-4d65-97ad-3b9f773bdf15","state":"parked","due":1800000000.0,"owner":"24b605bfcf1d6d22-0","busy":false,"reason":"max_tries","detail":"ConnectionRefusedError"}');
COMMIT;
