-- A database as schema version 1 made it: an ended call, and a dialled one left ringing.
-- Never change this file. Its index's own tables are left out, as SQLite makes them.
CREATE TABLE alembic_version (
  version_num VARCHAR(32) NOT NULL,
  CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
CREATE TABLE calls (
  serial INTEGER NOT NULL,
  id TEXT NOT NULL,
  started_us BIGINT NOT NULL,
  node TEXT NOT NULL,
  agent TEXT NOT NULL,
  party TEXT NOT NULL,
  state TEXT NOT NULL,
  end_reason TEXT,
  open_until_us BIGINT,
  recording TEXT,
  entry_count INTEGER NOT NULL,
  facts TEXT NOT NULL,
  summary TEXT NOT NULL,
  hook_state TEXT,
  hook_due_us BIGINT,
  hook_attempts INTEGER DEFAULT '0' NOT NULL,
  PRIMARY KEY (serial),
  UNIQUE (id)
);
CREATE INDEX calls_by_time ON calls (started_us, id, serial);
CREATE INDEX calls_by_party ON calls (party, started_us, id, serial);
CREATE INDEX calls_by_agent ON calls (agent, started_us, id, serial);
CREATE INDEX calls_by_state ON calls (state, started_us, id, serial);
CREATE INDEX calls_by_end_reason ON calls (end_reason, started_us, id, serial);
CREATE INDEX calls_with_open_until_us ON calls (open_until_us) WHERE open_until_us IS NOT NULL;
CREATE INDEX calls_with_hook_due_us ON calls (hook_due_us) WHERE hook_due_us IS NOT NULL;
CREATE TABLE entries (
  call_id TEXT NOT NULL,
  kind TEXT NOT NULL,
  number INTEGER NOT NULL,
  data TEXT NOT NULL,
  PRIMARY KEY (call_id, kind, number)
);
CREATE TABLE dial_keys (
  key_hash TEXT NOT NULL,
  request_hash TEXT NOT NULL,
  call_id TEXT NOT NULL,
  PRIMARY KEY (key_hash)
);
CREATE TABLE call_words (rowid INTEGER PRIMARY KEY, words TEXT NOT NULL);
CREATE VIRTUAL TABLE word_index_000000 USING fts5(words, content='', tokenize=ascii, detail=none, columnsize=0);
INSERT INTO alembic_version VALUES ('1');
INSERT INTO calls VALUES (1, 'a44100a753014ea3b771', 1798906208960486, 'a', 'default', '12025550101', 'ended', 'caller_hung_up', NULL, NULL, 2, '{"id":"a44100a753014ea3b771","carrier":"twilio","carrier_call_id":"CA4160e965c3664d4fac12003cce0e5055","direction":"inbound","from":"+12025550101","to":"+12025550102","agent":"default","params":{}}', '{"carrier_call_id":"CA4160e965c3664d4fac12003cce0e5055","answered_by":null,"model":"openai/gpt-realtime-2.1","duration_s":0.03,"end_detail":"","turns":0,"mean_delay_ms":null,"barge_ins":0,"recoveries":0,"usage":{"input_text_tokens":0,"input_audio_tokens":0,"cached_text_tokens":0,"cached_audio_tokens":0,"output_text_tokens":0,"output_audio_tokens":0,"transcription_tokens":0,"transcription_seconds":1.5,"billed_seconds":0.0,"charged_usd":0.0},"cost_usd":null,"unpriced":["transcription_minute"]}', NULL, NULL, 0);
INSERT INTO calls VALUES (2, 'd7ca5069acb9435884ad', 1798906209023121, 'a', 'default', '12025550199', 'ringing', NULL, 1798910409023121, NULL, 0, '{"id":"d7ca5069acb9435884ad","carrier":"twilio","carrier_call_id":"","direction":"outbound","from":"+12025550102","to":"+12025550199","agent":"default","params":{}}', '{"carrier_call_id":"","answered_by":null,"model":null,"duration_s":0.01,"end_detail":"","turns":0,"mean_delay_ms":null,"barge_ins":0,"recoveries":0,"usage":{"input_text_tokens":0,"input_audio_tokens":0,"cached_text_tokens":0,"cached_audio_tokens":0,"output_text_tokens":0,"output_audio_tokens":0,"transcription_tokens":0,"transcription_seconds":0.0,"billed_seconds":0.0,"charged_usd":0.0},"cost_usd":null,"unpriced":[]}', NULL, NULL, 0);
INSERT INTO entries VALUES ('a44100a753014ea3b771', 'event', 1, '{"type":"model_ready","at_s":0.024,"model":"openai/gpt-realtime-2.1","setup_ms":23}');
INSERT INTO entries VALUES ('a44100a753014ea3b771', 'line', 1, '{"speaker":"caller","starts_s":0.029,"ends_s":null,"status":"heard","text":"About my bicycle.","unheard_text":""}');
INSERT INTO dial_keys VALUES ('0bafe22156d2698c143b86040446d366ead863ba600d5c924f3d15c786ef4057', '5e16dbf7f70a79af772baa4ad57a28a3133efc98d84b4b28f1581841ce35f383', 'd7ca5069acb9435884ad');
INSERT INTO call_words (rowid, words) VALUES (1, '12025550101 2025550101 025550101 25550101 5550101 550101 50101 0101 101 12025550102 2025550102 025550102 25550102 5550102 550102 50102 0102 102 a44100a753014ea3b771 ca4160e965c3664d4fac12003cce0e5055 default about my bicycle');
INSERT INTO word_index_000000 (rowid, words) SELECT rowid, words FROM call_words;
