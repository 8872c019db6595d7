package store

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"time"

	"github.com/fxamacker/cbor/v2"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

const verifyRemedy = "run `sandbox-mcp verify`"

// checksum covers a row's key too, so that a value under a damaged key is not taken for good.
func checksum(value []byte, key []string) uint32 {
	var prefix []byte
	for _, part := range key {
		prefix = append(binary.AppendUvarint(prefix, uint64(len(part))), part...)
	}
	return crc32.Update(crc32.ChecksumIEEE(prefix), crc32.IEEETable, value)
}

// appendChecksum returns the body of a row: the value, then its checksum.
func appendChecksum(value []byte, key ...string) []byte {
	return binary.LittleEndian.AppendUint32(value[:len(value):len(value)], checksum(value, key))
}

func stripChecksum(body []byte, key ...string) (value []byte, ok bool) {
	end := len(body) - crc32.Size
	if end < 0 || binary.LittleEndian.Uint32(body[end:]) != checksum(body[:end], key) {
		return nil, false
	}
	return body[:end], true
}

// A rowCodec turns values into sealed CBOR, in which strings may hold any bytes.
type rowCodec struct {
	encoder cbor.EncMode
	decoder cbor.DecMode
}

func newRowCodec() rowCodec {
	// These fail only on bad options.
	encoder, _ := cbor.EncOptions{String: cbor.StringToByteString}.EncMode()
	decoder, _ := cbor.DecOptions{ByteStringToString: cbor.ByteStringToStringAllowed, MaxArrayElements: math.MaxInt32}.DecMode()
	return rowCodec{encoder, decoder}
}

func (r rowCodec) encode(value any, key ...string) []byte {
	raw, _ := r.encoder.Marshal(value) // The row types hold nothing that can fail.
	return appendChecksum(raw, key...)
}

func (r rowCodec) decode(body []byte, into any, key ...string) bool {
	raw, ok := stripChecksum(body, key...)
	return ok && r.decoder.Unmarshal(raw, into) == nil
}

// checkpointRow is the stored form of a checkpoint. Its numbers are part of the format.
type checkpointRow struct {
	History        string            `cbor:"1,keyasint"`
	Parent         string            `cbor:"2,keyasint,omitempty"`
	CreatedAt      int64             `cbor:"3,keyasint"`
	Reason         checkpoint.Reason `cbor:"4,keyasint"`
	Label          string            `cbor:"5,keyasint,omitempty"`
	Root           [32]byte          `cbor:"6,keyasint"`
	Base           [32]byte          `cbor:"7,keyasint"`
	Author         string            `cbor:"8,keyasint,omitempty"`
	Minor          bool              `cbor:"9,keyasint,omitempty"`
	Summary        string            `cbor:"10,keyasint,omitempty"`
	Undo           string            `cbor:"11,keyasint,omitempty"`
	Conversation   []messageRow      `cbor:"12,keyasint,omitempty"`
	Artifacts      []artifactRow     `cbor:"13,keyasint,omitempty"`
	AutoPullPaused bool              `cbor:"14,keyasint,omitempty"`
	Rewound        string            `cbor:"15,keyasint,omitempty"`
	Background     []string          `cbor:"16,keyasint,omitempty"`
	Shared         bool              `cbor:"17,keyasint,omitempty"`
	Applies        int64             `cbor:"20,keyasint,omitempty"`
	Forks          []forkRow         `cbor:"21,keyasint,omitempty"`
}

type forkRow struct {
	ID      string `cbor:"1,keyasint"`
	Parent  string `cbor:"2,keyasint"`
	Source  string `cbor:"3,keyasint,omitempty"`
	At      int64  `cbor:"4,keyasint"`
	Applies int64  `cbor:"5,keyasint,omitempty"`
}

type messageRow struct {
	Role    string `cbor:"1,keyasint"`
	Content string `cbor:"2,keyasint"`
}

type artifactRow struct {
	ID        string `cbor:"1,keyasint"`
	Name      string `cbor:"2,keyasint"`
	MediaType string `cbor:"3,keyasint"`
	Size      int64  `cbor:"4,keyasint"`
	BlobKey   string `cbor:"5,keyasint"`
}

func (v tenantStore) encodeCheckpoint(c *checkpoint.Checkpoint) []byte {
	row := checkpointRow{
		History: c.History, Parent: c.Parent, CreatedAt: c.CreatedAt.UnixNano(), Reason: c.Reason, Label: c.Label,
		Root: c.Root, Base: c.Base, Author: c.Author, Minor: c.Minor, AutoPullPaused: c.AutoPullPaused, Summary: c.Summary, Undo: c.Undo,
		Rewound: c.Rewound, Background: c.Background, Shared: c.Shared,
		Applies: c.Applies,
	}
	for _, f := range c.Forks {
		row.Forks = append(row.Forks, forkRow(f))
	}
	for _, m := range c.Conversation {
		row.Conversation = append(row.Conversation, messageRow(m))
	}
	for _, a := range c.Artifacts {
		row.Artifacts = append(row.Artifacts, artifactRow(a))
	}
	return v.rows.encode(&row, v.tenant, c.ID)
}

func (v tenantStore) decodeCheckpoint(id string, body []byte) (*checkpoint.Checkpoint, error) {
	var row checkpointRow
	if !v.rows.decode(body, &row, v.tenant, id) {
		return nil, errs.Corrupt.Errorf("the record of checkpoint %q is damaged or missing; %s", id, verifyRemedy)
	}
	c := &checkpoint.Checkpoint{
		ID: id, History: row.History, Parent: row.Parent, CreatedAt: time.Unix(0, row.CreatedAt).UTC(), Reason: row.Reason, Label: row.Label,
		Root: row.Root, Base: row.Base, Author: row.Author, Minor: row.Minor, AutoPullPaused: row.AutoPullPaused, Summary: row.Summary, Undo: row.Undo,
		Rewound: row.Rewound, Background: row.Background, Shared: row.Shared,
		Applies: row.Applies,
	}
	for _, f := range row.Forks {
		c.Forks = append(c.Forks, checkpoint.ForkPoint(f))
	}
	for _, m := range row.Conversation {
		c.Conversation = append(c.Conversation, checkpoint.Message(m))
	}
	for _, a := range row.Artifacts {
		c.Artifacts = append(c.Artifacts, checkpoint.Artifact(a))
	}
	return c, nil
}

func (v tenantStore) encodePin(name string, roots []tree.Hash) []byte {
	var value []byte
	for _, root := range roots {
		value = append(value, root[:]...)
	}
	return appendChecksum(value, v.tenant, name)
}

func (v tenantStore) decodePin(name string, body []byte) (roots []tree.Hash, err error) {
	const size = len(tree.Hash{})
	value, ok := stripChecksum(body, v.tenant, name)
	if !ok || len(value)%size != 0 {
		return nil, errs.Corrupt.Errorf("the pin %q is damaged; %s", name, verifyRemedy)
	}
	for ; len(value) > 0; value = value[size:] {
		roots = append(roots, tree.Hash(value))
	}
	return roots, nil
}
