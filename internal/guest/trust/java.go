package trust

import (
	"bytes"
	"crypto/sha1"
	"crypto/x509"
	"encoding/binary"
	"strconv"
)

// certificatesIn finds the certificates in one of Java's stores. Both formats that a JDK ships, JKS and PKCS #12
// without a password, hold them as plain DER.
func certificatesIn(store []byte) (certificates [][]byte) {
	const headerSize = 4 // of a DER sequence with a length of two bytes
	for {
		start := bytes.Index(store, []byte{0x30, 0x82})
		if start < 0 || start+headerSize > len(store) {
			return certificates
		}
		store = store[start:]
		der := store[:min(len(store), headerSize+int(binary.BigEndian.Uint16(store[2:])))]
		if _, err := x509.ParseCertificate(der); err == nil {
			certificates, store = append(certificates, der), store[len(der):]
		} else {
			store = store[1:]
		}
	}
}

// encodeJKS returns a store of trusted certificates in the format that every version of Java reads, with or without
// its usual password. The guest takes no library for so little.
func encodeJKS(certificates [][]byte) []byte {
	const magic, version, trustedCertificate = 0xfeedfeed, 2, 2
	order := binary.BigEndian
	var entries []byte
	var count uint32
	for i, der := range certificates {
		if _, err := x509.ParseCertificate(der); err != nil {
			continue // Java would refuse the whole store.
		}
		alias, kind := strconv.Itoa(i), "X.509"
		entries = order.AppendUint32(entries, trustedCertificate)
		entries = append(order.AppendUint16(entries, uint16(len(alias))), alias...)
		entries = order.AppendUint64(entries, 0) // when it was added
		entries = append(order.AppendUint16(entries, uint16(len(kind))), kind...)
		entries = append(order.AppendUint32(entries, uint32(len(der))), der...)
		count++
	}
	store := append(order.AppendUint32(order.AppendUint32(order.AppendUint32(nil, magic), version), count), entries...)
	// The format's checksum starts with the password in UTF-16, and a fixed phrase.
	sum := sha1.Sum(append([]byte("\x00c\x00h\x00a\x00n\x00g\x00e\x00i\x00tMighty Aphrodite"), store...))
	return append(store, sum[:]...)
}
