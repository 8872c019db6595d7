package credentials

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"time"
)

const (
	authorityKind  = "authority"
	authorityYears = 30
	// clockSkew is how far a sandbox's clock may differ, as on a machine that has slept.
	clockSkew = 7 * 24 * time.Hour
)

// An authority vouches for one host to one tenant's sandboxes. It is stored, because a program reads its roots once,
// and any process or replica may serve its next connection. One for each host means that a new credential changes no other's.
type authority struct {
	Certificate []byte `json:"certificate"` // DER
	Key         []byte `json:"key"`         // SEC 1
}

func (k *Keeper) authority(ctx context.Context, tenant, host string) (*authority, error) {
	ca, err := k.authorities.Get(ctx, tenant, host)
	if ca == nil && err == nil {
		err = k.authorities.Update(ctx, tenant, host, func(old *authority) (_ *authority, err error) {
			if ca = old; ca == nil {
				ca, err = newAuthority(host)
			}
			return ca, err
		})
	}
	if err != nil {
		return nil, fmt.Errorf("get the certificate authority for %s: %w", host, err)
	}
	return ca, nil
}

func newAuthority(host string) (*authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// Clients find an issuer by its name, so each needs its own. A host's name may be too long for one.
		Subject:   pkix.Name{Organization: []string{"sandbox-mcp"}, CommonName: "sandbox-mcp proxy " + rand.Text()},
		NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().AddDate(authorityYears, 0, 0),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		KeyUsage: x509.KeyUsageCertSign, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		PermittedDNSDomainsCritical: true,
	}
	// A kind of name that no constraint mentions is not limited at all.
	if ip := net.ParseIP(host); ip != nil {
		if v4 := ip.To4(); v4 != nil {
			ip = v4
		}
		template.PermittedDNSDomains = []string{"invalid"}
		template.PermittedIPRanges = []*net.IPNet{{IP: ip, Mask: net.CIDRMask(8*len(ip), 8*len(ip))}}
	} else {
		template.PermittedDNSDomains = []string{host}
		template.ExcludedIPRanges = []*net.IPNet{{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}}
	}
	ca := &authority{}
	if ca.Certificate, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err != nil {
		return nil, err
	}
	ca.Key, err = x509.MarshalECPrivateKey(key)
	return ca, err
}

func (a *authority) pem() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.Certificate})
}

// issue returns a server's certificate. That takes less time than a handshake, so none is kept.
func (a *authority) issue(host string) (*tls.Certificate, error) {
	issuer, err := x509.ParseCertificate(a.Certificate)
	if err != nil {
		return nil, err
	}
	issuerKey, err := x509.ParseECPrivateKey(a.Key)
	if err != nil {
		return nil, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"sandbox-mcp"}},
		NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(clockSkew),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, key.Public(), issuerKey)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}
