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

// checkpointRow is the stored form of a checkpoint. The id is the row's key.
type checkpointRow struct {
	checkpoint.Checkpoint
	Nanos int64 `cbor:"3,keyasint"` // CreatedAt
}

func (v tenantStore) encodeCheckpoint(c *checkpoint.Checkpoint) []byte {
	return v.rows.encode(&checkpointRow{*c, c.CreatedAt.UnixNano()}, v.tenant, c.ID)
}

func (v tenantStore) decodeCheckpoint(id string, body []byte) (*checkpoint.Checkpoint, error) {
	var row checkpointRow
	if !v.rows.decode(body, &row, v.tenant, id) {
		return nil, errs.Corrupt.Errorf("the record of checkpoint %q is damaged or missing; %s", id, verifyRemedy)
	}
	row.ID, row.CreatedAt = id, time.Unix(0, row.Nanos).UTC()
	return &row.Checkpoint, nil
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
